// Work that is done element by element: a norm's scale and shift, a residual sum, an activation, or
// the slope of one.
//
// It is a short list of steps. Values are numbered: first come the grids, then the lines, which are
// alike in every pixel, and then the result of each step. (x - centre) * scale with one grid and
// two lines is   (subtract, 0, 1), (multiply, 3, 2).
//
// A few neighbouring vectors go through all the steps at once. A result stays in registers for
// the next step, and is stored only if a later one needs it too.
#pragma once

#include "simd.h"

namespace jaxpad {

// In the order of OPERATIONS in _native/steps.py. A comparison gives a mask, for kSelect.
enum class Operation : std::int32_t {
  kAdd,
  kMultiply,
  kMaximum,
  kMinimum,
  kEqual,
  kUnequal,
  kAnd,  // The operands of those up to here may change places.
  kSubtract,
  kDivide,
  kGreater,
  kAtLeast,
  kSelect,
  kAffine,
  kLogistic,
  kSilu,
  kTanh,
  kErfc,
  kExp,
  kExpm1,
  kLog1p,
  kAbs,
  kCount
};

constexpr int kOperands = 4;  // Those that an operation does not take are 0.
constexpr Int kMostValues = 64;

constexpr bool commutes(Operation operation) { return operation <= Operation::kAnd; }

constexpr int count_operands(Operation operation) {
  if (operation < Operation::kSelect) return 2;
  return operation == Operation::kSelect ? 3 : operation == Operation::kAffine ? 4 : 1;
}

struct Step {
  Operation operation;
  std::array<int, kOperands> operands;
  bool follows = false;  // Whether its first operand is in the registers already.
  bool is_kept = false;
};

// The table has a row for each step. `first_result` is the number of the first one's value.
std::vector<Step> read_steps(const Array& table, Int first_result);

// A line has a pitch of 0.
struct Pixels {
  float* data;
  Int pitch;
};

class Steps {
 public:
  Steps(std::vector<Step>, Int grids, Int lines);

  // `operands` has the grids, and then the lines. `width` is whole vectors. `result` may be a grid.
  void run(const Pixels* operands, Pixels result, Int pixels, Int width) const;

 private:
  void run_rows(const Pixels* operands, Pixels result, Int rows, Int width) const;
  template <int kCount>
  void run_vectors(float* const* values, float* result, Int column) const;

  std::vector<Step> steps_;
  Int first_line_, first_result_;
};

// Lays `count` values, or one, along a line of `width`, again and again.
void fill_line(float* line, Int width, const float* values, Int count);

}  // namespace jaxpad
