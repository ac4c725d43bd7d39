// The maximum of each region and the number of its tap, in one pass over the taps.
#include "lines.h"

namespace jaxpad {
namespace {

// `Number` is void if the taps are not wanted.
template <class T, class Number>
struct Search {
  const T *x, *end;
  T* y;
  Number* numbers;
  float no_tap;

  JAXPAD_INLINE void write(Int offset, const Winner& winner, Int lanes) const {
    store(y + offset, winner.value, lanes);
    if constexpr (!std::is_void_v<Number>) store(numbers + offset, winner.number, lanes);
  }

  // If every tap holds the lowest value, the first one wins.
  JAXPAD_INLINE Winner before_taps(const Stretch& stretch, Vec first) const {
    if (stretch.rows.size == 0) return {Vec{}, splat(no_tap)};
    const Mask is_empty = equal(first, splat(-1));
    return {select(is_empty, Vec{}, splat(kLowest)),
            select(is_empty, splat(no_tap), stretch.rows[0].weight + first)};
  }

  template <int kVectors>
  JAXPAD_INLINE void in_run(const Stretch& stretch, const Run& run, Int i, Int lanes,
                            Int from_pitch, Int to_pitch) const {
    Winner winners[kVectors];
    const Winner start = before_taps(stretch, splat(run.taps.size ? run.taps[0].weight : -1));
    JAXPAD_UNROLL
    for (Winner& winner : winners) winner = start;
    for (const Tap& row : stretch.rows) {
      for (const Tap& tap : run.taps) {
        const Vec number = splat(row.weight + tap.weight);
        JAXPAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          winners[v].meet(stream(x + row.offset + tap.offset + i + v * from_pitch, lanes), number);
        }
      }
    }
    JAXPAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      write(stretch.output + run.start + i + v * to_pitch, winners[v], lanes);
    }
  }

  template <int kItems>
  JAXPAD_INLINE void in_shuffle(const Stretch& stretch, const Shuffle& shuffle, Int done) const {
    Winner winners[kItems];
    const Winner start = before_taps(stretch, shuffle.first_weight);
    JAXPAD_UNROLL
    for (Winner& winner : winners) winner = start;
    for (const Tap& row : stretch.rows) {
      for (const Read& read : shuffle.reads) {
        Vec values[kItems];
        read.from(x + row.offset, stretch.input_pitch, end, values);
        JAXPAD_UNROLL
        for (int i = 0; i < kItems; ++i) {
          const T* at = x + row.offset + read.offset + i * stretch.input_pitch;
          look_ahead(at), look_ahead(at + std::min<Int>(kLanes, end - at));
          winners[i].meet(select(read.lanes, values[i], splat(kLowest)), row.weight + read.weight);
        }
      }
    }
    JAXPAD_UNROLL
    for (int i = 0; i < kItems; ++i) {
      write(stretch.output + i * stretch.output_pitch + done, winners[i],
            stretch.block.length - done);
    }
  }

  template <int kItems>
  void operator()(std::integral_constant<int, kItems>, Scratch&, const Stretch& stretch) const {
    for (const Run& run : stretch.block.runs) {
      for_groups<kItems>(run.length, stretch.input_pitch, stretch.output_pitch,
                         [&](auto count, auto... place)
                             JAXPAD_ALWAYS { in_run<count>(stretch, run, place...); });
    }
    Int done = 0;
    for (const Shuffle& shuffle : stretch.block.shuffles)
      in_shuffle<kItems>(stretch, shuffle, done), done += kLanes;
  }
};

}  // namespace

void window_max(const Threads& threads, const Array& x, const Tables& tables, const Array& y,
                const Array* numbers, Int no_tap) {
  const Lines lines(x, tables, y, Weighing::kSum);
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    const T *begin = x.as<T>(), *end = begin + x.size();
    if (!numbers)
      return lines.for_each(threads, Search<T, void>{begin, end, y.as<T>(), nullptr, 0});
    require(numbers->size() == y.size(), "the numbers do not fit the output");
    with_number_type(numbers->type, [&](auto number) {
      using Number = decltype(number);
      lines.for_each(
          threads, Search<T, Number>{begin, end, y.as<T>(), numbers->as<Number>(), float(no_tap)});
    });
  });
}

}  // namespace jaxpad
