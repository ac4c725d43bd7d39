// The part of a grid that one task reads: a padded copy, small enough to stay in the cache.
#pragma once

#include <vector>

#include "footprint.h"

namespace jaxpad {

// Some blocks of some items.
struct Box {
  Int item, items;
  Ints first, counts;
};

class Slab {
 public:
  // Copies `channels` channels of what `box` reads. A pixel takes `width` elements of type `To`.
  template <class To, class From>
  void fill(const Array& grid, const Pass& pass, const Box& box, Int channel, Int channels,
            Int width) {
    for (int axis = 0; axis < kRank; ++axis) lay_out(pass[axis], box, axis);
    const Int line = positions_[2].size() * width;
    pitch_ = {Int(positions_[1].size()) * line, line, width};
    item_pitch_ = positions_[0].size() * pitch_[0];
    To* to = scratch_.get<To>(box.items * item_pitch_);
    data_ = to;
    for (Int item = box.item; item < box.item + box.items; ++item) {
      for (const Int d : positions_[0]) {
        for (const Int h : positions_[1]) {
          if (d < 0 || d >= grid.spatial[0] || h < 0 || h >= grid.spatial[1]) {
            clear(to, line);
          } else {
            const Int row = ((item * grid.spatial[0] + d) * grid.spatial[1] + h) * grid.spatial[2];
            fill_line(to, grid.as<From>() + row * grid.inner + channel, grid, channels, width);
          }
          to += line;
        }
      }
    }
  }

  const float* words() const { return static_cast<const float*>(data_); }

  // Offsets in elements: of a block of the box, and of a tap from there.
  Int block(Int item, Ints index) const { return item * item_pitch_ + dot(index, block_step_); }
  Int tap(Ints index) const { return dot(index, tap_step_); }
  bool has_adjacent_taps() const { return tap_step_[2] == 1; }

 private:
  Int dot(Ints index, Ints step) const {
    return index[0] * step[0] * pitch_[0] + index[1] * step[1] * pitch_[1] +
           index[2] * step[2] * pitch_[2];
  }

  // Holds the whole range of positions, or each block's taps if those are fewer.
  void lay_out(const Sweep& s, const Box& box, int axis) {
    const Int count = box.counts[axis], start = s.start + box.first[axis] * s.step;
    const Int span = (count - 1) * s.step + (s.taps - 1) * s.tap_step + 1;
    const bool is_range = is_range_[axis] = span <= count * s.taps;
    block_step_[axis] = is_range ? s.step : s.taps, tap_step_[axis] = is_range ? s.tap_step : 1;
    std::vector<Int>& positions = positions_[axis];
    positions.resize(is_range ? span : count * s.taps);
    for (Int i = 0; i < Int(positions.size()); ++i) {
      positions[i] = start + (is_range ? i : i / s.taps * s.step + i % s.taps * s.tap_step);
    }
  }

  template <class To, class From>
  void fill_line(To* to, const From* from, const Array& grid, Int channels, Int width) const {
    const std::vector<Int>& positions = positions_[2];
    const bool is_contiguous = is_range_[2] && channels == grid.inner && channels == width;
    for (Int i = 0, pixels, count = positions.size(); i < count; i += pixels) {
      const Int w = positions[i];
      const bool is_inside = 0 <= w && w < grid.spatial[2];
      pixels = is_inside && is_contiguous ? std::min(count - i, grid.spatial[2] - w) : 1;
      if (!is_inside || channels < width) clear(to + i * width, width);
      if (is_inside) copy(to + i * width, from + w * grid.inner, pixels * channels);
    }
  }

  Scratch scratch_;
  const void* data_ = nullptr;
  std::array<std::vector<Int>, kRank> positions_;
  std::array<bool, kRank> is_range_{};
  Ints pitch_{}, block_step_{}, tap_step_{};
  Int item_pitch_ = 0;
};

}  // namespace jaxpad
