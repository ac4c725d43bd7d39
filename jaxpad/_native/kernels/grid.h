// A convolution's grid, read and written a region at a time.
//
// A kernel sees only floats, in its own order, with no ends: the type, the layout, the borders and
// the items' sizes are all dealt with here. A region that needs none of that is used in place.
#pragma once

#include "kernels.h"
#include "matrix.h"

namespace jaxpad {

struct Span {
  Int first, count;

  Int end() const { return first + count; }
};

inline Span overlap(Span a, Span b) {
  const Int first = std::max(a.first, b.first);
  return {first, std::max<Int>(std::min(a.end(), b.end()) - first, 0)};
}

// Some positions of some items. They may lie outside the grid.
struct Box {
  Span items;
  Ints first, counts;

  Span along(int axis) const { return {first[axis], counts[axis]}; }
  Box with(int axis, Span span) const {
    Box box = *this;
    box.first[axis] = span.first;
    box.counts[axis] = span.count;
    return box;
  }
};

struct Region {
  Box box;
  Span channels;
  Int width;  // The floats that a kernel may touch in each pixel. Those past `channels` read as 0.
};

// A region as floats. Items and positions count from its corner.
struct View {
  float* data;
  Int item_pitch;
  Ints pitch;
  bool is_copy;
  Int channel_pitch = 1;

  Int offset(Ints at) const { return at[0] * pitch[0] + at[1] * pitch[1] + at[2] * pitch[2]; }
  Sheet sheet(Int item, Ints corner) const {
    return {{data + item * item_pitch + offset(corner), pitch[2], channel_pitch}, pitch[1]};
  }

  // Calls `body(offset)` for every `steps`-th pixel, `counts` of them in each of `items` items.
  template <class Body>
  void for_each(Int items, Ints counts, Ints steps, Body body) const {
    const View spaced{
        data, item_pitch, {pitch[0] * steps[0], pitch[1] * steps[1], pitch[2] * steps[2]}, is_copy};
    for (Int item = 0; item < items; ++item) {
      for_each_index(counts, [&](Ints at) { body(item * item_pitch + spaced.offset(at)); });
    }
  }

  // The offsets of those pixels.
  List<Int> list(std::vector<Int>& offsets, Int items, Ints counts, Ints steps) const {
    offsets.resize(items * product(counts));
    Int* next = offsets.data();
    for_each(items, counts, steps, [&](Int offset) { *next++ = offset; });
    return list_of(offsets);
  }
};

using Modes = std::array<Mode, kRank>;

class Grid {
 public:
  // `sizes` may be null. Otherwise item i's lengths start at sizes[i * 2 * kRank].
  Grid(const Array&, bool channels_first, const Modes&, const std::int32_t* sizes);

  const Array& array() const { return array_; }
  Ints lengths(Int item) const;

  bool is_within_items(const Box&) const;
  bool is_in_place(const Region&) const;
  View read(const Region&, Scratch&) const;
  void read_into(const Region&, const View&) const;

  // A kernel fills the view that `reserve` gives, and `write` stores what lies within the items.
  View reserve(const Region&, Scratch&) const;
  void write(const Region&, const View&) const;

  // Writes zeros in the view wherever the region lies past its item.
  void clear_filler(const Region&, const View&) const;

  // The transpose of reading a border. From now on, `write` keeps what falls outside the grid but
  // within `extent`, and `fold_rim` adds that onto the positions that a border would copy.
  void keep_rim(const std::array<Span, kRank>& extent);
  void fold_rim(const Threads&) const;

 private:
  Matrix pixels(Int item, Ints position, Int channel) const;
  Sheet sheet(Int item, Ints corner, Int channel) const;
  void write_rim(const Region&, const View&) const;
  template <class Body>
  void for_rim(Int item, Int d, Int h, Span, Body) const;

  Array array_;
  bool channels_first_;
  Modes modes_;
  const std::int32_t* sizes_;

  std::array<Span, kRank> extent_{};
  std::vector<Int> rim_lines_;  // The pixel at which each line of an item's rim starts.
  mutable std::vector<float> rim_;
};

}  // namespace jaxpad
