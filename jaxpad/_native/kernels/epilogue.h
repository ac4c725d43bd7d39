// The steps that follow a convolution, done while its results are still in the cache. Their first
// grid is the convolution's result, and a second may be a residual.
#pragma once

#include <optional>

#include "finish.h"
#include "grid.h"

namespace jaxpad {

class Epilogue {
 public:
  // If `finishes_early`, the kernel does the first steps itself, as many as finish.h can.
  Epilogue(const Convolution&, const Array& target, bool finishes_early);
  Epilogue(const Epilogue&) = delete;

  bool is_empty() const { return !steps_ && early_.empty(); }

  // The early steps for a region of the target. Its pixels are whole vectors.
  Finish start(const Region&) const;

  // Does the others, in place.
  void apply(const Region&, const View&, const Finish&) const;

 private:
  const float* line(Int value) const;
  std::optional<EarlyStep> as_early(const Step&) const;
  void take_early_steps(std::vector<Step>&);

  std::vector<EarlyStep> early_;
  std::optional<Steps> steps_;
  std::vector<float> lines_;
  std::optional<Grid> residual_;
  Int line_pitch_, first_line_ = 1, first_result_ = 1;
};

}  // namespace jaxpad
