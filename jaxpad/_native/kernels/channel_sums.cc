// The gradient of a bias. Rows are summed in parts of a fixed size, against drift.
#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace jaxpad {
namespace {

constexpr Int kPartElements = 64 * 1024, kRowsAtOnce = 8;

// Adds `count` elements, as rows of `width`, onto one such row.
template <class T>
void add_rows(float* sums, Int width, const T* from, Int count) {
  for (; count >= kRowsAtOnce * width; from += kRowsAtOnce * width, count -= kRowsAtOnce * width) {
    for_vectors(width, [&](Int i, Int lanes) JAXPAD_ALWAYS {
      Vec sum{};
      JAXPAD_UNROLL
      for (Int row = 0; row < kRowsAtOnce; ++row) sum += load(from + row * width + i, lanes);
      store(sums + i, load(sums + i, lanes) + sum, lanes);
    });
  }
  for (; count > 0; from += width, count -= width) {
    for_vectors(std::min(width, count), [&](Int i, Int lanes) {
      store(sums + i, load(sums + i, lanes) + load(from + i, lanes), lanes);
    });
  }
}

}  // namespace

void channel_sums(const Threads& threads, const Array& x, const Array& sums) {
  const Int channels = x.inner, runs = sums.size() / channels;
  require(sums.type == x.type && sums.size() % channels == 0 && x.outer % runs == 0,
          "the sums do not fit");
  // A row is as many pixels as fill whole vectors, unless the pixels are wide.
  const Int width = channels < 8 * kLanes ? channels * kLanes : channels;
  const Int length = x.size() / runs, each = round_up(kPartElements, kRowsAtOnce * width);
  const Int parts = ceil_div(length, each);
  std::vector<float> partial(runs * parts * channels);
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    parallel_ranges<Scratch>(threads, runs * parts, x.size() / 4,
                             [&](Scratch& scratch, Int begin, Int end) {
                               float* row = scratch.get(width);
                               for (Int task = begin; task < end; ++task) {
                                 const Int first = task % parts * each;
                                 clear(row, width);
                                 add_rows(row, width, x.as<T>() + task / parts * length + first,
                                          std::min(each, length - first));
                                 add_rows(&partial[task * channels], channels, row, width);
                               }
                             });
    std::vector<float> total(channels);
    for (Int run = 0; run < runs; ++run) {
      clear(total.data(), channels);
      add_rows(total.data(), channels, &partial[run * parts * channels], parts * channels);
      copy(sums.as<T>() + run * channels, total.data(), channels);
    }
  });
}

}  // namespace jaxpad
