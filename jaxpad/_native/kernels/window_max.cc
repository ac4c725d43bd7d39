// The maximum of each region and the number of its tap, in one pass over the taps.
#include <limits>

#include "lines.h"

namespace jaxpad {
namespace {

// Taps come in row-major order, so this keeps the last NaN, or else the first maximum.
struct Winner {
  Vec value, number;

  JAXPAD_INLINE void replace_if(Mask wins, Vec challenger, Vec its_number) {
    value = select(wins, challenger, value), number = select(wins, its_number, number);
  }
};

constexpr float kLowest = -std::numeric_limits<float>::infinity();

// `Number` is void if the taps are not wanted.
template <class T, class Number>
struct Search {
  const T *x, *end;
  T* y;
  Number* numbers;

  JAXPAD_INLINE void write(Int offset, const Winner& winner, Int lanes) const {
    store(y + offset, winner.value, lanes);
    if constexpr (!std::is_void_v<Number>) store(numbers + offset, winner.number, lanes);
  }

  template <int kVectors>
  JAXPAD_INLINE void in_run(const Stretch& stretch, const Run& run, Int i, Int lanes) const {
    Winner winners[kVectors];
    const float first = run.taps.size ? stretch.rows[0].weight + run.taps[0].weight : 0;
    JAXPAD_UNROLL for (Winner& winner : winners) winner = {splat(kLowest), splat(first)};
    for (const Tap& row : stretch.rows) {
      for (const Tap& tap : run.taps) {
        const Vec number = splat(row.weight + tap.weight);
        JAXPAD_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec value = load(x + row.offset + tap.offset + i + v * kLanes, lanes);
          winners[v].replace_if(greater_or_nan(value, winners[v].value), value, number);
        }
      }
    }
    JAXPAD_UNROLL for (int v = 0; v < kVectors; ++v) {
      write(stretch.output + run.start + i + v * kLanes, winners[v], lanes);
    }
  }

  void operator()(Scratch&, const Stretch& stretch) const {
    require(stretch.rows.size > 0, "a region is empty");
    for (const Run& run : stretch.block.runs) {
      for_vector_groups(run.length, [&](auto count, Int i, Int lanes) JAXPAD_ALWAYS {
        in_run<count>(stretch, run, i, lanes);
      });
    }
    Int done = 0;
    for (const Shuffle& shuffle : stretch.block.shuffles) {
      Winner winner{splat(kLowest), stretch.rows[0].weight + shuffle.first_weight};
      for (const Tap& row : stretch.rows) {
        for (const Read& read : shuffle.reads) {
          const Vec value = select(read.lanes, read.from(x + row.offset, end), splat(kLowest));
          winner.replace_if(greater_or_nan(value, winner.value), value, row.weight + read.weight);
        }
      }
      write(stretch.output + done, winner, stretch.block.length - done);
      done += kLanes;
    }
  }
};

}  // namespace

void window_max(const Threads& threads, const Array& x, const Tables& tables, const Array& y,
                const Array* numbers) {
  const Lines lines(x, tables, y, Weighing::kSum);
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    const T *begin = x.as<T>(), *end = begin + x.size();
    if (!numbers) return lines.for_each(threads, Search<T, void>{begin, end, y.as<T>(), nullptr});
    require(numbers->size() == y.size(), "the numbers do not fit the output");
    with_number_type(numbers->type, [&](auto number) {
      using Number = decltype(number);
      lines.for_each(threads, Search<T, Number>{begin, end, y.as<T>(), numbers->as<Number>()});
    });
  });
}

}  // namespace jaxpad
