// The commonest steps after a convolution, done to its sums before they leave the registers: a
// norm's map, a residual, the bounds of a ReLU, and SiLU. Each takes the result of the one before.
#pragma once

#include "functions.h"
#include "steps.h"

namespace jaxpad {

struct EarlyStep {
  Operation operation;
  std::array<const float*, kOperands - 1> lines;  // A sum has none, and adds the residual.
};

struct Finish {
  List<EarlyStep> steps;
  Int column = 0;                   // Where the lines start.
  const float* residual = nullptr;  // Its pixels lie as the results do.

  // For the results that start so many floats and columns further on.
  Finish shifted(Int offset, Int columns) const {
    return {steps, column + columns, residual ? residual + offset : nullptr};
  }

  // `offset(r)` says where row r lies.
  template <int kRows, int kVectors, class Offset>
  JAXPAD_INLINE void apply(Vec (&sums)[kRows][kVectors], Offset offset) const {
    for (const auto& [operation, lines] : steps) {
      const auto each = [&](auto function, auto... line) JAXPAD_ALWAYS {
        JAXPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          JAXPAD_UNROLL
          for (int r = 0; r < kRows; ++r)
            sums[r][v] = function(sums[r][v], load(line + column + v * kLanes)...);
        }
      };
      if (operation == Operation::kAffine) {
        each([](Vec x, Vec centre, Vec scale, Vec shift) { return (x - centre) * scale + shift; },
             lines[0], lines[1], lines[2]);
      } else if (operation == Operation::kMaximum) {
        each([](Vec x, Vec least) { return at_least(x, least); }, lines[0]);
      } else if (operation == Operation::kMinimum) {
        each([](Vec x, Vec most) { return at_most(x, most); }, lines[0]);
      } else if (operation == Operation::kSilu) {
        each([](Vec x) JAXPAD_ALWAYS { return silu(x); });
      } else {
        JAXPAD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const float* row = residual + offset(r);
          JAXPAD_UNROLL
          for (int v = 0; v < kVectors; ++v) sums[r][v] += load(row + v * kLanes);
        }
      }
    }
  }
};

}  // namespace jaxpad
