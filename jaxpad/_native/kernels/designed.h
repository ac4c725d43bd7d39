// Tells numbers that somebody chose from numbers that were learned or measured.
//
// With chosen numbers, the direct sum has exact properties that programs rely on: a weight of zero
// hides its input, weights of one sign keep that of the inputs, and whole numbers add up exactly.
// Winograd's forms have none of these.
#pragma once

#include "grid.h"

namespace jaxpad {

// The lanes that are not multiples of 1/256, which covers filters such as (1 2 1) / 4 too.
JAXPAD_INLINE IntVec has_fraction(Vec v) {
  constexpr float kRounder = 1 << 15;  // From here on, floats lie 1/256 apart.
  const Vec size = Vec(magnitude(v));
  return (size < kRounder) & (size + kRounder - kRounder != size);
}

// Whether a region has no such fractions. Measured data has one in its first pixels.
inline bool is_whole(const Region& region, const View& view) {
  const Ints counts = region.box.counts;
  bool is_whole = true;
  view.for_each(region.box.items.count, {counts[0], counts[1], 1}, {1, 1, 1}, [&](Int line) {
    for (Int pixel = 0; is_whole && pixel < counts[2]; ++pixel) {
      for (Int i = 0; i < region.width; i += kLanes) {
        is_whole &= !any(has_fraction(load(view.data + line + pixel * view.pitch[2] + i)));
      }
    }
  });
  return is_whole;
}

// What the weights of some columns have shown so far.
class WeightTraits {
 public:
  void restart(Int columns) {
    columns_ = columns;
    has_zero_ = false;
    missing_.clear();
    for (Int i = 0; i < columns; i += kLanes) missing_.push_back(is_column(i) & kLearned);
  }

  // `lines` has a line of `width` weights for each channel, from `column` on.
  void look_at(const float* lines, Int channels, Int column, Int width) {
    for (Int i = 0; i < width; i += kLanes) {
      IntVec zeros{};
      for (Int c = 0; c < channels; ++c) zeros |= load(lines + c * width + i) == 0;
      has_zero_ |= any(zeros & is_column(column + i));

      IntVec& missing = missing_[(column + i) / kLanes];
      for (Int c = 0; c < channels && any(missing != 0); ++c) {
        const Vec v = load(lines + c * width + i);
        missing &= ~(((v < 0) & kNegative) | ((v > 0) & kPositive) | (has_fraction(v) & kFraction));
      }
    }
  }

  // Learned weights have no zero, and each column has both signs and a fraction.
  bool are_learned() const {
    const auto lacks = [](IntVec missing) { return any(missing != 0); };
    return !has_zero_ && std::none_of(missing_.begin(), missing_.end(), lacks);
  }

 private:
  static constexpr int kNegative = 1, kPositive = 2, kFraction = 4;
  static constexpr int kLearned = kNegative | kPositive | kFraction;

  IntVec is_column(Int first) const { return kLaneNumbers < int(columns_ - first); }

  Int columns_ = 0;
  bool has_zero_ = false;
  std::vector<IntVec> missing_;
};

}  // namespace jaxpad
