// The stencil: first a weighted sum of whole input lines, then the taps along that line.
#include "lines.h"

namespace jaxpad {
namespace {

// The same place in each item of a bundle.
template <class T>
struct Bundle {
  T* data;
  Int pitch;

  Bundle operator+(Int offset) const { return {data + offset, pitch}; }
  T* operator[](Int item) const { return data + item * pitch; }
};

// A tap of weight 1 is copied, which keeps subnormal numbers and the sign of zero.
template <int kItems, class To, class From>
JAXPAD_INLINE void sum_taps(Bundle<To> to, Bundle<From> from, List<Tap> taps, float divisor,
                            Int n) {
  if (taps.size == 1 && taps[0].weight == 1 && divisor == 1) {
    for (int item = 0; item < kItems; ++item) copy(to[item], from[item] + taps[0].offset, n);
    return;
  }
  const float scale = 1 / divisor;
  for_groups<kItems>(n, from.pitch, to.pitch,
                     [&](auto count, Int i, Int lanes, Int from_pitch, Int to_pitch) JAXPAD_ALWAYS {
                       Vec sums[count] = {};
                       for (const Tap& tap : taps) {
                         JAXPAD_UNROLL
                         for (Int v = 0; v < count.value; ++v) {
                           sums[v] += tap.weight *
                                      stream(from.data + tap.offset + i + v * from_pitch, lanes);
                         }
                       }
                       JAXPAD_UNROLL
                       for (Int v = 0; v < count.value; ++v)
                         store(to.data + i + v * to_pitch, sums[v] * scale, lanes);
                     });
}

// Memory may be read up to `end`.
template <int kItems, class To, class From>
void along_line(Bundle<To> to, Bundle<const From> from, const From* end, const Block& block,
                float divisor) {
  for (const Run& run : block.runs) {
    sum_taps<kItems>(to + run.start, from, run.taps, divisor * run.divisor, run.length);
  }
  const bool only_copies = block.only_copies && divisor == 1;
  const Int length = block.length;
  Int done = 0;
  for (const Shuffle& shuffle : block.shuffles) {
    Vec sums[kItems] = {}, values[kItems];
    for (const Read& read : shuffle.reads) {
      read.from(from.data, from.pitch, end, values);
      JAXPAD_UNROLL
      for (int i = 0; i < kItems; ++i) {
        sums[i] = select(read.lanes, only_copies ? values[i] : sums[i] + read.weight * values[i],
                         sums[i]);
      }
    }
    if (!only_copies) {
      const Vec scale = 1 / (divisor * shuffle.divisor);
      JAXPAD_UNROLL
      for (Vec& sum : sums) sum *= scale;
    }
    JAXPAD_UNROLL
    for (int i = 0; i < kItems; ++i) store(to[i] + done, sums[i], length - done);
    done += kLanes;
  }
}

template <class T>
void run(const Threads& threads, const Lines& lines, const T* x, const T* end, T* y) {
  lines.for_each(threads, [&](auto items, Scratch& scratch, const Stretch& stretch) {
    const Block& block = stretch.block;
    const List<Tap> rows = stretch.rows;
    const Bundle<const T> from{x, stretch.input_pitch};
    const Bundle<T> to{y + stretch.output, stretch.output_pitch};
    if (rows.size == 1 && rows[0].weight == 1) {
      return along_line<items>(to, from + rows[0].offset, end, block, stretch.divisor);
    }
    const Int width = block.high - block.low, pitch = (ceil_div(width, kLanes) + 2) * kLanes;
    float* sums = scratch.get(items * pitch);
    sum_taps<items>(Bundle<float>{sums, pitch}, from, rows, 1, width);
    along_line<items>(to, Bundle<const float>{sums, pitch}, sums + items * pitch, block,
                      stretch.divisor);
  });
}

}  // namespace

void stencil(const Threads& threads, const Array& x, const Tables& tables, const Array& y) {
  const Lines lines(x, tables, y, Weighing::kProduct);
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    run(threads, lines, x.as<T>(), x.as<T>() + x.size(), y.as<T>());
  });
}

}  // namespace jaxpad
