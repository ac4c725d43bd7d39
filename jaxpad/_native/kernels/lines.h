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

  // From lines that lie `pitch` apart. Memory may be read up to `end`.
  template <class T, int kItems>
  JAXPAD_INLINE void from(const T* line, Int pitch, const T* end, Vec (&values)[kItems]) const {
    const auto read = [&](bool reads_second, bool is_near_end) JAXPAD_ALWAYS {
      JAXPAD_UNROLL
      for (int i = 0; i < kItems; ++i) {
        const T* at = line + offset + i * pitch;
        const Vec low = load(at, is_near_end ? end - at : kLanes);
        values[i] = permute(
            low, reads_second ? load(at + kLanes, is_near_end ? end - at - kLanes : kLanes) : low,
            index);
      }
    };
    if (end - line < offset + (kItems - 1) * pitch + 2 * kLanes) return read(needs_second, true);
    needs_second ? read(true, false) : read(false, false);
  }
};

// A vector of outputs that spans several positions.
struct Shuffle {
  Vec divisor, first_weight;  // -1 in a lane without taps.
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
  Int input_pitch, output_pitch;  // From one item of a bundle to the next.
};

// Short lines of several items go together, which shares the walk through the tables.
constexpr Int kBundle = 4;

// Calls `body(count, i, lanes, from_pitch, to_pitch)` for groups of `count` vectors that cover `n`
// elements of `kItems` items. The vectors of a group lie those pitches apart.
template <int kItems, class Body>
JAXPAD_INLINE void for_groups(Int n, Int from_pitch, Int to_pitch, Body body) {
  if constexpr (kItems == 1) {
    for_vector_groups(n, [&](auto count, Int i, Int lanes)
                             JAXPAD_ALWAYS { body(count, i, lanes, kLanes, kLanes); });
  } else {
    for_vectors(n, [&](Int i, Int lanes) JAXPAD_ALWAYS {
      body(std::integral_constant<Int, kItems>(), i, lanes, from_pitch, to_pitch);
    });
  }
}

enum class Weighing { kProduct, kSum };  // How the weights of two axes combine.

class Lines {
 public:
  Lines(const Array& x, const Tables& tables, const Array& y, Weighing weighing);

  // Calls `body(items, scratch, stretch)` for every stretch of the output. `items` is a constant.
  template <class Body>
  void for_each(const Threads& threads, Body body) const {
    struct State {
      Scratch scratch;
      std::vector<Tap> rows;
    };
    const Int places = places_.size(), each = y_.spatial[0] * y_.spatial[1] * places;
    const Int units = (y_.outer - bundles_ * (kBundle - 1)) * each;
    parallel_ranges<State>(threads, units, work_, [&](State& state, Int begin, Int end) {
      state.rows.resize(most_rows_);
      Int place = begin % places, h = begin / places % y_.spatial[1];
      Int d = begin % each / places / y_.spatial[1], bundle = begin / each;
      for (Int unit = begin; unit < end; ++unit) {
        const Int item = bundle + std::min(bundle, bundles_) * (kBundle - 1);
        const Stretch here = stretch(item, d, h, places_[place], state.rows.data());
        bundle < bundles_ ? body(std::integral_constant<int, kBundle>(), state.scratch, here)
                          : body(std::integral_constant<int, 1>(), state.scratch, here);
        if (++place < places) continue;
        place = 0;
        if (++h < y_.spatial[1]) continue;
        h = 0;
        if (++d == y_.spatial[0]) d = 0, ++bundle;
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

  JAXPAD_INLINE Stretch stretch(Int item, Int d, Int h, const Place& place, Tap* rows) const {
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
    const Int line = (item * y_.spatial[0] + d) * y_.spatial[1] + h;
    return {block,
            line * y_.spatial[2] * y_.inner + place.start,
            {rows, count},
            depth.divisors[a.index] * height.divisors[b.index],
            x_.positions() * x_.inner,
            y_.positions() * y_.inner};
  }

  void add_blocks(Int begin, Int end, Int first_output, Int repeats);

  Array x_, y_;
  Tables tables_;
  Weighing weighing_;
  Int most_rows_, most_taps_, work_, bundles_;
  std::vector<Block> blocks_;
  std::vector<Place> places_;
};

}  // namespace jaxpad
