// The stencil: first a weighted sum of whole input lines, then the taps along that line.
#include "lines.h"

namespace jaxpad {
namespace {

// A tap of weight 1 is copied, which keeps subnormal numbers and the sign of zero.
template <class To, class From>
JAXPAD_INLINE void sum_taps(To* to, const From* from, List<Tap> taps, float divisor, Int n) {
  if (taps.size == 1 && taps[0].weight == 1 && divisor == 1) return copy(to, from + taps[0].offset, n);
  const float scale = 1 / divisor;
  for_vector_groups(n, [&](auto count, Int i, Int lanes) JAXPAD_ALWAYS {
    Vec sums[count] = {};
    for (const Tap& tap : taps) {
      JAXPAD_UNROLL for (Int v = 0; v < count.value; ++v) {
        sums[v] += tap.weight * load(from + tap.offset + i + v * kLanes, lanes);
      }
    }
    JAXPAD_UNROLL for (Int v = 0; v < count.value; ++v) store(to + i + v * kLanes, sums[v] * scale, lanes);
  });
}

// Memory may be read up to `end`.
template <class To, class From>
void along_line(To* to, const From* from, const From* end, const Block& block, float divisor) {
  for (const Run& run : block.runs) {
    sum_taps(to + run.start, from, run.taps, divisor * run.divisor, run.length);
  }
  const bool only_copies = block.only_copies && divisor == 1;
  Int left = block.length;
  for (const Shuffle& shuffle : block.shuffles) {
    Vec sum{};
    if (only_copies) {
      for (const Read& read : shuffle.reads) sum = select(read.lanes, read.from(from, end), sum);
    } else {
      for (const Read& read : shuffle.reads) {
        sum = select(read.lanes, sum + read.weight * read.from(from, end), sum);
      }
      sum *= 1 / (divisor * shuffle.divisor);
    }
    store(to, sum, left);
    to += std::min(left, kLanes), left -= kLanes;
  }
}

template <class T>
void run(const Threads& threads, const Lines& lines, const T* x, const T* end, T* y) {
  lines.for_each(threads, [&](Scratch& scratch, const Stretch& stretch) {
    const Block& block = stretch.block;
    const List<Tap> rows = stretch.rows;
    if (rows.size == 0) return clear(y + stretch.output, block.length);
    if (rows.size == 1 && rows[0].weight == 1) {
      return along_line(y + stretch.output, x + rows[0].offset, end, block, stretch.divisor);
    }
    const Int width = block.high - block.low;
    float* line = scratch.get(width + 2 * kLanes);
    sum_taps(line, x, rows, 1, width);
    along_line(y + stretch.output, line, line + width + 2 * kLanes, block, stretch.divisor);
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
