// Turns tables into work on lines. A line is the last spatial axis with the inner one, flattened.
#pragma once

#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace jaxpad {

struct Tap {
  Int offset;
  float weight;
};

// Neighbouring outputs whose taps are neighbours too: whole vectors can be read as they lie.
struct Run {
  Int start, length;
  List<Tap> taps;
  float divisor;
};

// One tap for some lanes of a vector, picked from the two vectors at `offset`.
struct Read {
  IntVec index;
  Vec weight;
  Mask lanes;
  Int offset;
  bool needs_second;

  template <class T>
  JAXPAD_INLINE Vec from(const T* line, const T* end) const {
    const T* at = line + offset;
    const Vec low = load(at, end - at);
    return permute(low, needs_second ? load(at + kLanes, end - at - kLanes) : low, index);
  }
};

// A vector of outputs that spans several positions.
struct Shuffle {
  Vec divisor, first_weight;
  List<Read> reads;
};

// A stretch of a line that stays in the cache, as either runs or shuffles.
struct Block {
  Int length;
  Int low, high;  // It reads this range of the input line. Offsets count from `low`.
  bool only_copies;
  std::vector<Run> runs;
  std::vector<Shuffle> shuffles;
  std::vector<Tap> taps;
  std::vector<Read> reads;
};

// A block, at its place in one output line.
struct Stretch {
  const Block& block;
  Int output;      // Its offset in the output.
  List<Tap> rows;  // The offset in the input of `block.low`, in each line that it reads.
  float divisor;
};

enum class Weighing { kProduct, kSum };  // How the weights of two axes combine.

class Lines {
 public:
  Lines(const Array& x, const Tables& tables, const Array& y, Weighing weighing);

  // Calls `body(scratch, stretch)` for every stretch of the output.
  template <class Body>
  void for_each(const Threads& threads, Body body) const {
    struct State {
      Scratch scratch;
      std::vector<Tap> rows;
    };
    const Int places = places_.size(), lines = y_.outer * y_.spatial[0] * y_.spatial[1];
    parallel_ranges<State>(threads, lines * places, work_, [&](State& state, Int begin, Int end) {
      state.rows.resize(most_rows_);
      Int line = begin / places, place = begin % places;
      Int h = line % y_.spatial[1], d = line / y_.spatial[1] % y_.spatial[0];
      Int item = line / y_.spatial[1] / y_.spatial[0];
      for (Int unit = begin; unit < end; ++unit) {
        body(state.scratch, stretch(line, item, d, h, places_[place], state.rows.data()));
        if (++place < places) continue;
        place = 0, ++line;
        if (++h < y_.spatial[1]) continue;
        h = 0;
        if (++d == y_.spatial[0]) d = 0, ++item;
      }
    });
  }

 private:
  struct Place {
    Int block, start, shift;
  };
  struct Row {
    Int index, shift;
  };

  static JAXPAD_INLINE Row locate(const Table& table, Int output) {
    if (table.repeats == 1 || output < table.head) return {output, 0};
    const Int repeat = std::min((output - table.head) / table.block, table.repeats - 1);
    const Int row = output - repeat * table.block;
    return {row, row < table.head + table.block ? repeat * table.advance : 0};
  }

  JAXPAD_INLINE Stretch stretch(Int line, Int item, Int d, Int h, const Place& place,
                                Tap* rows) const {
    const Table &depth = tables_[0], &height = tables_[1];
    const Row a = locate(depth, d), b = locate(height, h);
    const Block& block = blocks_[place.block];
    const Int pitch = x_.spatial[2] * x_.inner;
    Int count = 0;
    for (Int i = depth.ends[a.index]; i < depth.ends[a.index + 1]; ++i) {
      const Int plane = (item * x_.spatial[0] + depth.positions[i] + a.shift) * x_.spatial[1];
      for (Int j = height.ends[b.index]; j < height.ends[b.index + 1]; ++j) {
        const float u = depth.weights[i], v = height.weights[j];
        rows[count++] = {(plane + height.positions[j] + b.shift) * pitch + block.low + place.shift,
                         weighing_ == Weighing::kProduct ? u * v : u + v};
      }
    }
    return {block, line * y_.spatial[2] * y_.inner + place.start, {rows, count},
            depth.divisors[a.index] * height.divisors[b.index]};
  }

  void add_blocks(Int begin, Int end, Int first_output, Int repeats);

  Array x_, y_;
  Tables tables_;
  Weighing weighing_;
  Int most_rows_, most_taps_, work_;
  std::vector<Block> blocks_;
  std::vector<Place> places_;
};

}  // namespace jaxpad
