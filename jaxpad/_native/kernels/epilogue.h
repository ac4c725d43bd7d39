// What follows a convolution pixel by pixel, done while its results are still in the cache: a
// norm's scale and shift, a residual sum, an activation.
//
// It is a short list of steps. Values are numbered: 0 is the convolution's result, 1 the residual,
// then come the lines, which have one entry or one for each column, and then the result of each
// step. (x - centre) * scale with two lines is   (subtract, 0, 2), (multiply, 4, 3).
#pragma once

#include <optional>

#include "grid.h"

namespace jaxpad {

// In the order of OPERATIONS in _native/epilogue.py. A comparison gives a mask, for kSelect.
enum class Operation : std::int32_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kMaximum,
  kMinimum,
  kGreater,
  kAtLeast,
  kSelect,
  kAffine,
  kLogistic,
  kTanh,
  kErfc,
  kCount
};

constexpr int kOperands = 4;  // Those that an operation does not take are 0.

class Epilogue {
 public:
  Epilogue(const Convolution&, const Array& target);

  bool is_empty() const { return steps_.empty(); }

  // Changes a region of the target in place. Its pixels are whole vectors.
  void apply(const Region&, const View&) const;

 private:
  static constexpr Int kResidual = 1, kFirstLine = 2, kMostValues = 64;

  struct Step {
    Operation operation;
    std::array<Int, kOperands> operands;
  };

  std::vector<Step> steps_;
  std::vector<float> lines_;
  std::optional<Grid> residual_;
  Int line_pitch_, first_result_;
};

}  // namespace jaxpad
