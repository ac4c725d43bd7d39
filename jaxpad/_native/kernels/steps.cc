#include "steps.h"

#include <numeric>

#include "functions.h"
#include "workspace.h"

namespace jaxpad {
namespace {

constexpr int kAtOnce = 8;

bool compares(Operation o) {
  return o == Operation::kEqual || o == Operation::kUnequal || o == Operation::kGreater ||
         o == Operation::kAtLeast;
}

template <int kCount, class Function, class... Others>
JAXPAD_INLINE void change(Vec (&x)[kCount], Function function, Others... others) {
  JAXPAD_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = function(x[i], load(others + i * kLanes)...);
}

// `operand(i)` gives those after the first, which is `x`. A comparison leaves `x`, and stores
// `mask`.
template <int kCount, class Operand>
JAXPAD_INLINE void perform(Operation operation, Vec (&x)[kCount], Operand operand, float* mask) {
  const auto with = [&](auto function) JAXPAD_ALWAYS { change(x, function, operand(1)); };
  const auto compare = [&](auto holds) JAXPAD_ALWAYS {
    const float* other = operand(1);
    JAXPAD_UNROLL
    for (int i = 0; i < kCount; ++i)
      store(mask + i * kLanes, Vec(holds(x[i], load(other + i * kLanes))));
  };
  switch (operation) {
    case Operation::kAdd:
      return with([](Vec a, Vec b) { return a + b; });
    case Operation::kMultiply:
      return with([](Vec a, Vec b) { return a * b; });
    case Operation::kMaximum:
      return with([](Vec a, Vec b) { return b != b ? b : at_least(a, b); });
    case Operation::kMinimum:
      return with([](Vec a, Vec b) { return b != b ? b : at_most(a, b); });
    case Operation::kEqual:
      return compare([](Vec a, Vec b) { return a == b; });
    case Operation::kUnequal:
      return compare([](Vec a, Vec b) { return a != b; });
    case Operation::kAnd:
      return with([](Vec a, Vec b) { return Vec(IntVec(a) & IntVec(b)); });
    case Operation::kSubtract:
      return with([](Vec a, Vec b) { return a - b; });
    case Operation::kDivide:
      return with([](Vec a, Vec b) { return a / b; });
    case Operation::kGreater:
      return compare([](Vec a, Vec b) { return a > b; });
    case Operation::kAtLeast:
      return compare([](Vec a, Vec b) { return a >= b; });
    case Operation::kSelect:
      return change(
          x, [](Vec no, Vec holds, Vec yes) { return IntVec(holds) < 0 ? yes : no; }, operand(1),
          operand(2));
    case Operation::kAffine:
      return change(
          x, [](Vec a, Vec centre, Vec scale, Vec shift) { return (a - centre) * scale + shift; },
          operand(1), operand(2), operand(3));
    case Operation::kLogistic:
      return change(x, [](Vec a) JAXPAD_ALWAYS { return logistic(a); });
    case Operation::kSilu:
      return change(x, [](Vec a) JAXPAD_ALWAYS { return silu(a); });
    case Operation::kTanh:
      return change(x, [](Vec a) JAXPAD_ALWAYS { return hyperbolic_tangent(a); });
    case Operation::kErfc:
      return change(x, [](Vec a) JAXPAD_ALWAYS { return complementary_error(a); });
    case Operation::kExp:
      return change(x, [](Vec a) JAXPAD_ALWAYS { return exponential(a); });
    case Operation::kExpm1:
      return change(x, [](Vec a) JAXPAD_ALWAYS { return exponential_less_one(a); });
    case Operation::kLog1p:
      return change(x, [](Vec a) JAXPAD_ALWAYS { return logarithm_of_one_more(a); });
    default:
      return change(x, [](Vec a) { return Vec(magnitude(a)); });
  }
}

template <int kCount>
JAXPAD_INLINE void store_all(float* to, const Vec (&x)[kCount]) {
  JAXPAD_UNROLL
  for (int i = 0; i < kCount; ++i) store(to + i * kLanes, x[i]);
}

}  // namespace

std::vector<Step> read_steps(const Array& table, Int first_result) {
  require(table.type == Type::kInt32 && table.inner == 1 + kOperands, "a step does not fit");
  const Int count = table.size() / table.inner;
  require(first_result + count <= kMostValues, "there are too many steps");
  std::vector<Step> steps(count);
  for (Int i = 0; i < count; ++i) {
    const std::int32_t* words = table.as<std::int32_t>() + i * table.inner;
    require(0 <= words[0] && words[0] < int(Operation::kCount), "there is no such operation");
    steps[i] = {Operation(words[0]), {words[1], words[2], words[3], words[4]}};
    for (const Int value : steps[i].operands)
      require(0 <= value && value < first_result + i, "a value is missing");
  }
  return steps;
}

Steps::Steps(std::vector<Step> steps, Int grids, Int lines)
    : steps_(std::move(steps)), first_line_(grids), first_result_(grids + lines) {
  Int latest = -1, number = first_result_;  // `latest` is the value that is in the registers.
  for (Step& step : steps_) {
    if (commutes(step.operation) && step.operands[1] == latest)
      std::swap(step.operands[0], step.operands[1]);
    step.follows = step.operands[0] == latest;
    for (int place = step.follows; place < count_operands(step.operation); ++place) {
      if (step.operands[place] < first_result_) continue;
      Step& maker = steps_[step.operands[place] - first_result_];
      maker.is_kept = !compares(maker.operation);
    }
    latest = compares(step.operation) ? step.operands[0] : number;
    ++number;
  }
}

template <int kCount>
void Steps::run_vectors(float* const* values, float* result, Int column) const {
  const Int first_result = first_result_;
  float* const* kept = values + first_result;
  Vec x[kCount] = {};
  for (const Step& step : steps_) {
    const auto operand = [&](int place) JAXPAD_ALWAYS {
      const Int number = step.operands[place];
      float* first = values[number];
      advance(first, number < first_result ? column : 0);
      return first;
    };
    if (!step.follows) change(x, [](Vec, Vec first) { return first; }, operand(0));
    perform(step.operation, x, operand, *kept);
    if (step.is_kept) store_all(*kept, x);
    ++kept;
  }
  store_all(result + column, x);
}

void Steps::run_rows(const Pixels* operands, Pixels result, Int rows, Int width) const {
  Vec kept[kMostValues][kAtOnce];
  float* values[kMostValues];
  for (Int i = 0; i < first_result_; ++i) values[i] = operands[i].data;
  for (size_t i = 0; i < steps_.size(); ++i)
    values[first_result_ + i] = reinterpret_cast<float*>(kept[i]);
  const Int vectors = width / kLanes, each = ceil_div(vectors, ceil_div(vectors, kAtOnce));
  for (Int row = 0; row < rows; ++row, result.data += result.pitch) {
    for (Int first = 0; first < vectors; first += each) {
      with_constant<kAtOnce>(std::min(each, vectors - first), [&](auto count) {
        run_vectors<count>(values, result.data, first * kLanes);
      });
    }
    for (Int i = 0; i < first_line_; ++i) values[i] += operands[i].pitch;
  }
}

// Narrow pixels that lie end to end are joined into longer rows.
void Steps::run(const Pixels* operands, Pixels result, Int pixels, Int width) const {
  const auto is_dense = [&](Pixels grid) { return grid.pitch == width; };
  const Int joined = kAtOnce / std::gcd<Int>(width / kLanes, kAtOnce), length = joined * width;
  if (width >= kAtOnce * kLanes || pixels < 2 * joined || !is_dense(result) ||
      !std::all_of(operands, operands + first_line_, is_dense)) {
    return run_rows(operands, result, pixels, width);
  }
  Pixels rows[kMostValues];
  float* line = workspace().lines.get((first_result_ - first_line_) * length);
  for (Int i = 0; i < first_line_; ++i) rows[i] = {operands[i].data, length};
  for (Int i = first_line_; i < first_result_; ++i, line += length) {
    fill_line(line, length, operands[i].data, width);
    rows[i] = {line, 0};
  }
  const Int rest = pixels % joined * width, done = pixels * width - rest;
  run_rows(rows, {result.data, length}, pixels / joined, length);
  for (Int i = 0; i < first_line_; ++i) rows[i].data += done;
  if (rest) run_rows(rows, {result.data + done, length}, 1, rest);
}

void fill_line(float* line, Int width, const float* values, Int count) {
  if (count == 1) {
    return for_vectors(width, [&](Int i, Int n) { store(line + i, splat(*values), n); });
  }
  for (Int i = 0; i < width; i += count) copy(line + i, values, std::min(count, width - i));
}

}  // namespace jaxpad
