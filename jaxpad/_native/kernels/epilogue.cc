#include "epilogue.h"

#include "functions.h"
#include "workspace.h"

namespace jaxpad {
namespace {

// Each step goes over a block of this many floats, so that all values stay in the first cache.
constexpr Int kBlockFloats = 768;

// A value for a block of pixels. A line is the same at every pixel, and so has a pitch of 0.
struct Rows {
  float* data;
  Int pitch;
};

struct Block {
  Int pixels, width;
  Rows result;

  template <class Function, class... Operands>
  JAXPAD_INLINE void map(Function function, Operands... operands) const {
    const Block block = *this;
    float* to = block.result.data;
    for (Int pixel = 0; pixel < block.pixels; ++pixel, to += block.result.pitch) {
      for_vector_groups(block.width, [&](auto count, Int first, Int) JAXPAD_ALWAYS {
        constexpr Int kCount = decltype(count)::value;
        Vec results[kCount];
        JAXPAD_UNROLL
        for (Int i = 0; i < kCount; ++i)
          results[i] = function(load(operands.data + first + i * kLanes)...);
        JAXPAD_UNROLL
        for (Int i = 0; i < kCount; ++i) store(to + first + i * kLanes, results[i]);
      });
      ((operands.data += operands.pitch), ...);
    }
  }
};

void perform(Operation operation, const Block& block, const std::array<Rows, kOperands>& operands) {
  const auto [a, b, c, d] = operands;
  switch (operation) {
    case Operation::kAdd:
      return block.map([](Vec x, Vec y) { return x + y; }, a, b);
    case Operation::kSubtract:
      return block.map([](Vec x, Vec y) { return x - y; }, a, b);
    case Operation::kMultiply:
      return block.map([](Vec x, Vec y) { return x * y; }, a, b);
    case Operation::kDivide:
      return block.map([](Vec x, Vec y) { return x / y; }, a, b);
    case Operation::kMaximum:
      return block.map([](Vec x, Vec y) { return y != y ? y : at_least(x, y); }, a, b);
    case Operation::kMinimum:
      return block.map([](Vec x, Vec y) { return y != y ? y : at_most(x, y); }, a, b);
    case Operation::kGreater:
      return block.map([](Vec x, Vec y) { return Vec(x > y); }, a, b);
    case Operation::kAtLeast:
      return block.map([](Vec x, Vec y) { return Vec(x >= y); }, a, b);
    case Operation::kSelect:
      return block.map([](Vec mask, Vec no, Vec yes) { return IntVec(mask) < 0 ? yes : no; }, a, b,
                       c);
    case Operation::kAffine:
      return block.map(
          [](Vec shift, Vec scale, Vec x, Vec centre) { return (x - centre) * scale + shift; }, a,
          b, c, d);
    case Operation::kLogistic:
      return block.map([](Vec x) JAXPAD_ALWAYS { return logistic(x); }, a);
    case Operation::kTanh:
      return block.map([](Vec x) JAXPAD_ALWAYS { return hyperbolic_tangent(x); }, a);
    default:
      return block.map([](Vec x) JAXPAD_ALWAYS { return complementary_error(x); }, a);
  }
}

}  // namespace

Epilogue::Epilogue(const Convolution& c, const Array& target)
    : line_pitch_(target.inner), first_result_(kFirstLine + c.lines.size()) {
  if (!c.steps) return;
  require(c.steps->type == Type::kInt32 && c.steps->inner == 1 + kOperands, "a step does not fit");
  const Int count = c.steps->size() / c.steps->inner;
  require(first_result_ + count <= kMostValues, "the epilogue is too long");
  for (Int i = 0; i < count; ++i) {
    const std::int32_t* words = c.steps->as<std::int32_t>() + i * c.steps->inner;
    require(0 <= words[0] && words[0] < int(Operation::kCount), "there is no such operation");
    steps_.push_back({Operation(words[0]), {words[1], words[2], words[3], words[4]}});
    for (const Int value : steps_.back().operands) {
      require(0 <= value && value < first_result_ + i && (value != kResidual || c.residual),
              "a value is missing");
    }
  }

  lines_.resize(c.lines.size() * line_pitch_ + kLanes);
  float* to = lines_.data();
  for (const Array& line : c.lines) {
    require(line.type == Type::kFloat32 && (line.size() == 1 || line.size() == line_pitch_),
            "a line does not fit");
    if (line.size() == 1) {
      std::fill_n(to, line_pitch_, *line.as<float>());
    } else {
      copy(to, line.as<float>(), line_pitch_);
    }
    to += line_pitch_;
  }

  if (!c.residual) return;
  require(c.residual->type == target.type && c.residual->size() == target.size(),
          "the residual does not fit");
  Array residual = target;
  residual.data = c.residual->data;
  residual_.emplace(residual, c.channels_first, Modes{}, nullptr);
}

void Epilogue::apply(const Region& region, const View& out) const {
  Workspace& own = workspace();
  const Int width = region.width, pitch = out.pitch[2], length = region.box.counts[2];
  const Int at_once = std::max<Int>(kBlockFloats / width, 1), count = steps_.size();
  // It has the target's type and layout, so its pixels lie at the same offsets.
  float* residual = residual_ ? residual_->read(region, own.source).data : out.data;
  float* results = own.spare.get(count * at_once * width);
  float* lines = const_cast<float*>(lines_.data()) + region.channels.first;
  Rows values[kMostValues];
  for (Int i = kFirstLine; i < first_result_; ++i)
    values[i] = {lines + (i - kFirstLine) * line_pitch_, 0};
  for (Int i = 0; i < count; ++i)
    values[first_result_ + i] = {results + i * at_once * width, width};

  const Ints rows = {region.box.counts[0], region.box.counts[1], 1};
  out.for_each(region.box.items.count, rows, {1, 1, 1}, [&](Int row) {
    for (Int first = 0; first < length; first += at_once) {
      const Int offset = row + first * pitch, pixels = std::min(at_once, length - first);
      values[0] = values[first_result_ + count - 1] = {out.data + offset, pitch};
      values[kResidual] = {residual + offset, pitch};
      for (Int i = 0; i < count; ++i) {
        const auto [a, b, c, d] = steps_[i].operands;
        perform(steps_[i].operation, {pixels, width, values[first_result_ + i]},
                {values[a], values[b], values[c], values[d]});
      }
    }
  });
}

}  // namespace jaxpad
