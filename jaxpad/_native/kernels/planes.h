// A box of a grid as one flat plane for each channel and each phase of the strides. Vectors then
// run along the rows, however few the channels are.
#pragma once

#include <vector>

#include "footprint.h"
#include "matrix.h"

namespace jaxpad {

// How blocks of outputs read their inputs along one axis.
struct Links {
  struct Link {
    Int tap, target_phase, source_phase, shift;
  };
  std::vector<Link> all;
  Int blocks, start, margin, source_stride = 1, target_stride = 1;

  Links() = default;
  Links(const Window& w, Int taps, bool upsamples, Int target_length) {
    for (Int n : {w.stride, w.dilation, taps}) require_small(n, 1);
    require_small(w.before);
    require(w.stride + w.dilation * (taps - 1) < 1 << 24, "a window is too wide");
    (upsamples ? target_stride : source_stride) = w.stride;
    blocks = ceil_div(target_length, target_stride);
    const Int phase = upsamples ? (-w.before % w.stride + w.stride) % w.stride : 0;
    margin = (phase + (taps - 1) * w.dilation) / w.stride;
    start = upsamples ? (w.before + phase) / w.stride - margin : -w.before;
    for (Int tap = 0; tap < taps; ++tap) {
      const Int at = phase + tap * w.dilation, shift = at / w.stride, rest = at % w.stride;
      all.push_back(upsamples ? Link{tap, rest, 0, margin - shift} : Link{tap, 0, rest, shift});
    }
  }
};

class Planes {
 public:
  // A tile may run this far past the last block.
  static constexpr Int kSlack = 4 * kLanes;

  Planes(const Array& grid, bool channels_first, Int channels, Ints stride, Ints extent)
      : grid_(grid),
        channels_first_(channels_first),
        channels_(channels),
        stride_(stride),
        extent_(extent) {
    require(volume(extent) * volume(stride) * channels < 0x1p27, "a box is too large");
    require(channels_first || channels == grid.inner, "groups need the channels first");
    // An odd number of vectors keeps the planes from sharing cache sets.
    pitch_ = (ceil_div(Int(volume(extent)) + kSlack, kLanes) | 1) * kLanes;
  }

  Int pitch() const { return pitch_; }
  Int size() const { return plane({stride_[0], 0, 0}); }
  Int plane(Ints phase) const { return flatten(phase, stride_) * channels_ * pitch_; }
  Int offset(Ints index) const { return flatten(index, extent_); }

  // Entry i of phase p is position `origin + i * stride + p`. Outside the grid it reads as zero.
  template <class T>
  void read(float* planes, Scratch& scratch, Int item, Int channel, Ints origin,
            Ints counts) const {
    for_sheets<T>(planes, item, channel, [&](T* grid, float* sheet, Ints phase) {
      float* mixed = width() > 1 ? scratch.get(pitch_ * width()) : sheet;
      for_rows(origin, phase, counts, [&](Int row, Int from, Int begin, Int end) {
        clear(mixed + row, begin), clear(mixed + row + end, extent_[2] * width() - end);
        copy(mixed + row + begin, grid + from, end - begin);
      });
      if (width() > 1) interleave<false>(sheet, mixed, width(), sheet_pitch(), span(counts));
    });
  }

  template <class T>
  void write(float* planes, Scratch& scratch, Int item, Int channel, Ints origin,
             Ints counts) const {
    for_sheets<T>(planes, item, channel, [&](T* grid, float* sheet, Ints phase) {
      float* mixed = width() > 1 ? scratch.get(pitch_ * width()) : sheet;
      if (width() > 1) interleave<true>(mixed, sheet, width(), sheet_pitch(), span(counts));
      for_rows(origin, phase, counts, [&](Int row, Int to, Int begin, Int end) {
        copy(grid + to, mixed + row + begin, end - begin);
      });
    });
  }

  // The entries up to the last of `counts`, in whole vectors.
  Int span(Ints counts) const {
    return ceil_div(offset({counts[0] - 1, counts[1] - 1, counts[2]}), kLanes) * kLanes;
  }

 private:
  static double volume(Ints n) { return double(n[0]) * n[1] * n[2]; }

  // A sheet is the planes that lie interleaved in the grid's rows.
  Int inner() const { return channels_first_ ? 1 : channels_; }
  Int width() const { return stride_[2] * inner(); }
  Int sheet_pitch() const { return channels_ / inner() * pitch_; }

  template <class T, class Body>
  JAXPAD_INLINE void for_sheets(float* planes, Int item, Int channel, Body body) const {
    for_each_index({channels_ / inner(), stride_[0], stride_[1]}, [&](Ints i) {
      const Ints phase{i[1], i[2], 0};
      T* grid = grid_.as<T>() + (item * grid_.inner + channel + i[0]) * grid_.positions();
      body(grid, planes + plane(phase) + i[0] * pitch_, phase);
    });
  }

  // Calls `body(row, offset, begin, end)`: that range of the sheet's row is at `offset` in the
  // grid.
  template <class Body>
  JAXPAD_INLINE void for_rows(Ints origin, Ints phase, Ints counts, Body body) const {
    const Ints n = grid_.spatial;
    const Int most = counts[2] * stride_[2], begin = std::clamp<Int>(-origin[2], 0, most);
    const Int end = std::clamp(n[2] - origin[2], begin, most), each = inner();
    for_each_index({1, counts[0], counts[1]}, [&](Ints i) JAXPAD_ALWAYS {
      const Int d = origin[0] + i[1] * stride_[0] + phase[0],
                h = origin[1] + i[2] * stride_[1] + phase[1];
      const bool exists = 0 <= d && d < n[0] && 0 <= h && h < n[1] && begin < end;
      const Int at = exists ? flatten({d, h, origin[2] + begin}, n) * each : 0;
      body(offset({i[1], i[2], 0}) * width(), at, begin * each, (exists ? end : begin) * each);
    });
  }

  Array grid_;
  bool channels_first_;
  Int channels_;
  Ints stride_, extent_;
  Int pitch_;
};

}  // namespace jaxpad
