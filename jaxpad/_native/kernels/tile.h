// The matrix product under the convolutions: tiles of results that stay in registers.
//
// It works on words of 32 bits. A word is a float or, if `paired`, two bfloat16 terms of a sum.
#pragma once

#include "finish.h"

namespace jaxpad {

constexpr Int kTileVectors = kRegisters == 32 ? 4 : 3;

// `length` terms, which start at these offsets on the two sides.
struct Segment {
  Int left, right, length;
};

// The cache lines of the weights that are needed next. They are asked for a few at a time, between
// the segments of a product, so that they arrive while it is being made.
class Lookahead {
 public:
  static constexpr Int kLongestSegment = 64;

  bool is_done() const { return next_ == lines_.size(); }
  Int bytes() const { return lines_.capacity() * sizeof(char*); }

  void restart() {
    lines_.clear();
    next_ = 0;
  }

  void add(const void* from, Int bytes) {
    for (Int i = 0; i < bytes; i += 64) lines_.push_back(static_cast<const char*>(from) + i);
  }

  JAXPAD_INLINE void advance() {
    const size_t end = std::min(next_ + kLinesAtOnce, lines_.size());
    for (size_t i = next_; i < end; ++i) __builtin_prefetch(lines_[i], 0, 2);
    next_ = end;
  }

 private:
  static constexpr size_t kLinesAtOnce = 8;

  std::vector<const char*> lines_;
  size_t next_ = 0;
};

// Term k of a segment, for row r, is the word
//     left[rows[r] + segment.left + k * left_step]
// times the line of `width` words at
//     right[segment.right + k * right_step].
// Their sum goes to result[result_rows[r]].
struct Product {
  const float* left;
  List<Int> rows;
  Int left_step;
  const float* right;
  Int right_step;
  Int width;  // Whole vectors.
  List<Segment> segments;
  float* result;
  List<Int> result_rows;
  bool adds = false;            // Whether the result is added to,
  const float* bias = nullptr;  // or else starts from this line, or from zero.
  Finish finish;
  Lookahead* ahead = nullptr;
  Int next_panel = 0;  // How far on the lines lie that come next, if they are still in memory.
  bool paired = false;
  bool on_matrix_unit = false;  // Only pairs can be.
};

void multiply(const Product&);
void multiply_on_matrix_unit(const Product&);

// Appends a segment, or lengthens the last if this one continues it.
void append(std::vector<Segment>&, Segment, Int left_step, Int right_step);

// Pairs each of `count` floats that came from bfloat16 with the one `distance` on, in place.
void pair_up(float* words, Int distance, Int count);

// The width of the panels that cover `width` most evenly. A tile is one panel wide.
inline Int panel_width(Int width) {
  const Int vectors = ceil_div(width, kLanes);
  return ceil_div(vectors, ceil_div(vectors, kTileVectors)) * kLanes;
}

// Calls `body(column, width)` for each panel.
template <class Body>
void for_panels(Int columns, Body body) {
  const Int width = panel_width(columns), whole = round_up(columns, kLanes);
  for (Int column = 0; column < whole; column += width)
    body(column, std::min(width, whole - column));
}

inline List<Int> evenly_spaced(std::vector<Int>& offsets, Int count, Int pitch) {
  offsets.resize(count);
  for (Int i = 0; i < count; ++i) offsets[i] = i * pitch;
  return list_of(offsets);
}

// A pitch for `width` floats whose multiples spread over all the sets of a cache.
inline Int odd_pitch(Int width) { return (ceil_div(width, kLanes) | 1) * kLanes; }

}  // namespace jaxpad
