#include "epilogue.h"

#include "workspace.h"

namespace jaxpad {

Epilogue::Epilogue(const Convolution& c, const Array& target, bool finishes_early)
    : line_pitch_(target.inner + kLanes) {
  if (!c.epilogue) return;
  const auto& [table, grids, lines] = *c.epilogue;
  require(grids.size() <= 1, "an epilogue has one residual");
  first_line_ += grids.size();
  first_result_ = first_line_ + lines.size();
  std::vector<Step> steps = read_steps(table, first_result_);

  lines_.resize(lines.size() * line_pitch_);
  float* to = lines_.data();
  for (const Array& line : lines) {
    require(line.type == Type::kFloat32 && (line.size() == 1 || line.size() == target.inner),
            "a line does not fit");
    fill_line(to, target.inner, line.as<float>(), line.size());
    to += line_pitch_;
  }
  if (finishes_early) take_early_steps(steps);
  if (!steps.empty()) steps_.emplace(std::move(steps), first_line_, lines.size());

  if (grids.empty()) return;
  require(grids[0].type == target.type && grids[0].size() == target.size(),
          "the residual does not fit");
  Array residual = target;
  residual.data = grids[0].data;
  residual_.emplace(residual, c.channels_first, Modes{}, nullptr);
}

// Null for another kind of value.
const float* Epilogue::line(Int value) const {
  const bool is_a_line = first_line_ <= value && value < first_result_;
  return is_a_line ? &lines_[(value - first_line_) * line_pitch_] : nullptr;
}

std::optional<EarlyStep> Epilogue::as_early(const Step& step) const {
  auto [x, a, b, c] = step.operands;
  if (commutes(step.operation) && a == 0) std::swap(x, a);
  const EarlyStep early{step.operation, {line(a), line(b), line(c)}};
  const bool adds_the_residual = a == 1 && first_line_ == 2;
  const auto has_nan = [&](const float* values) {
    IntVec found{};
    for_vectors(line_pitch_,
                [&](Int i, Int n) { found |= magnitude(load(values + i, n)) > kInfinity; });
    return any(found);
  };
  const auto fits = [&](Operation operation) {
    if (operation == Operation::kMaximum || operation == Operation::kMinimum)
      return early.lines[0] && !has_nan(early.lines[0]);
    if (operation == Operation::kAffine) return early.lines[0] && early.lines[1] && early.lines[2];
    return operation == Operation::kSilu || (operation == Operation::kAdd && adds_the_residual);
  };
  return x == 0 && fits(step.operation) ? std::optional(early) : std::nullopt;
}

// The steps that are left find the last early result in the place of the convolution's.
void Epilogue::take_early_steps(std::vector<Step>& steps) {
  const auto reads_the_first_grid = [](const Step& step) {
    const auto operands = step.operands.begin();
    return std::count(operands, operands + count_operands(step.operation), 0) > 0;
  };
  while (!steps.empty() && std::none_of(steps.begin() + 1, steps.end(), reads_the_first_grid)) {
    const std::optional<EarlyStep> early = as_early(steps[0]);
    if (!early) return;
    early_.push_back(*early);
    steps.erase(steps.begin());
    for (Step& step : steps) {
      for (int& value : step.operands)
        value = value == first_result_ ? 0 : value - (value > first_result_);
    }
  }
}

Finish Epilogue::start(const Region& region) const {
  // It has the target's type and layout, so its pixels lie at the same offsets.
  const float* residual = residual_ ? residual_->read(region, workspace().residual).data : nullptr;
  return {list_of(early_), region.channels.first, residual};
}

void Epilogue::apply(const Region& region, const View& out, const Finish& finish) const {
  if (!steps_) return;
  Pixels operands[kMostValues];
  for (Int i = first_line_; i < first_result_; ++i)
    operands[i] = {const_cast<float*>(line(i)) + region.channels.first, 0};

  const auto [depth, height, width] = region.box.counts;
  const Int pitch = out.pitch[2], lines_at_once = out.pitch[1] == width * pitch ? height : 1;
  const Int pixels = lines_at_once * width;
  out.for_each(region.box.items.count, {depth, height / lines_at_once, 1}, {1, 1, 1}, [&](Int at) {
    operands[0] = {out.data + at, pitch};
    if (residual_) operands[1] = {const_cast<float*>(finish.residual) + at, pitch};
    steps_->run(operands, operands[0], pixels, region.width);
  });
}

}  // namespace jaxpad
