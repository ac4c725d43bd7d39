// Ragged batches of one axis with many channels. Tables would take longer to make than to use.
#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace jaxpad {
namespace {

constexpr Int kSerialTerms = 64;  // A long sum is taken in parts, so that it drifts less.

// One item's ranges. Only those near its ends are listed; between them each is a stride further on.
class Sequence {
 public:
  Sequence(const Array& ranges, const Spacing& spacing, Int item, Int length)
      : listed_(ranges.as<Range>() + item * ranges.positions() + 1),
        ends_(ranges.positions() / 2),
        count_(listed_[-1].taps),
        spacing_(spacing),
        length_(length) {}

  JAXPAD_INLINE Range operator[](Int output) const {
    if (output >= count_) return {0, 0, 1};
    const bool is_middle = output >= ends_ && output < count_ - ends_;
    Range r = listed_[is_middle        ? ends_ - 1
                      : output < ends_ ? output
                                       : output - count_ + 2 * ends_];
    const Int first = r.first + is_middle * (output - ends_ + 1) * spacing_.stride;
    require(r.taps <= 0 || (first >= 0 && first + (r.taps - 1) * spacing_.steps.position < length_),
            "a tap is outside the input");
    return r.first = first, r;
  }

  // How many outputs from `output` on are alike, and have taps that lie side by side.
  JAXPAD_INLINE Int run(Int output) const {
    if (spacing_.stride > 1 || output < ends_ || output >= count_ - ends_) return 1;
    (*this)[count_ - ends_ - 1];  // It checks the last of them.
    return count_ - ends_ - output;
  }

  // Calls `body(output)` for every output that may read a position from `top` to `bottom`.
  template <class Body>
  JAXPAD_INLINE void for_readers(Int top, Int bottom, Int outputs, Body body) const {
    const Int count = std::min(count_, outputs), tail = std::max(count_ - ends_, ends_);
    const Range& r = listed_[ends_ - 1];
    const Int begin =
        ends_ - 1 + (top - r.first - r.taps * spacing_.steps.position) / spacing_.stride;
    const Int end = std::min({ends_ + (bottom - r.first) / spacing_.stride, tail, count});
    for (Int output = 0; output < std::min(ends_, count); ++output) body(output);
    for (Int output = std::max(begin, ends_); output < end; ++output) body(output);
    for (Int output = tail; output < count; ++output) body(output);
  }

 private:
  const Range* listed_;
  Int ends_, count_;
  Spacing spacing_;
  Int length_;
};

void check(const Array& ranges, const Spacing& spacing, const Array& x, const Array& y) {
  require(ranges.type == Type::kInt32 && ranges.inner == 3 && ranges.positions() % 2 == 1 &&
              ranges.positions() > 1,
          "the ranges are malformed");
  require(ranges.outer == x.outer && x.outer == y.outer && x.inner == y.inner && x.type == y.type,
          "the arrays do not fit together");
  for (Int n : {spacing.stride, spacing.steps.position, x.positions(), y.positions(), x.inner})
    require_small(n, 1);
  require_small(spacing.steps.number, 0);
}

// Calls `body(range, from, to, n)` for each run of `n` output elements, with the offsets of its
// first tap and of itself.
template <class Body>
void for_outputs(const Threads& threads, const Array& ranges, const Spacing& spacing,
                 const Array& x, const Array& y, Body body) {
  const Int count = y.positions(), length = x.positions(), inner = x.inner;
  parallel_ranges<NoState>(
      threads, y.outer * count, x.size() + y.size(), [&](NoState, Int a, Int b) {
        for (Int item = a / count; item * count < b; ++item) {
          const Sequence sequence(ranges, spacing, item, length);
          const Int end = std::min(b, (item + 1) * count);
          for (Int unit = std::max(a, item * count), run; unit < end; unit += run) {
            const Range r = sequence[unit - item * count];
            run = std::min(sequence.run(unit - item * count), end - unit);
            body(r, (item * length + r.first) * inner, unit * inner, run * inner);
          }
        }
      });
}

template <class T>
void sum(const Threads& threads, const Array& ranges, const Spacing& spacing, const Array& x,
         const Array& y) {
  const Int pitch = spacing.steps.position * x.inner;
  const T* in = x.as<T>();
  T* out = y.as<T>();
  for_outputs(threads, ranges, spacing, x, y, [=](Range r, Int from, Int to, Int n) JAXPAD_ALWAYS {
    if (r.taps == 1 && r.value == 1) return copy(out + to, in + from, n);
    const float scale = 1.f / r.value;
    for_vector_groups(n, [&](auto count, Int c, Int lanes) JAXPAD_ALWAYS {
      Vec totals[count] = {};
      for (Int begin = 0; begin < r.taps; begin += kSerialTerms) {
        Vec sums[count] = {};
        for (Int t = begin; t < std::min<Int>(begin + kSerialTerms, r.taps); ++t) {
          JAXPAD_UNROLL
          for (Int v = 0; v < count.value; ++v)
            sums[v] += stream(in + from + t * pitch + c + v * kLanes, lanes);
        }
        JAXPAD_UNROLL
        for (Int v = 0; v < count.value; ++v) totals[v] += sums[v];
      }
      JAXPAD_UNROLL
      for (Int v = 0; v < count.value; ++v)
        store(out + to + c + v * kLanes, totals[v] * scale, lanes);
    });
  });
}

// A task owns a band of `x`, which stays in the cache.
template <class T>
void spread(const Threads& threads, const Array& ranges, const Spacing& spacing, const Array& y,
            const Array& x) {
  const Int length = x.positions(), count = y.positions(), inner = x.inner,
            step = spacing.steps.position;
  const Int height = std::max(kTaskElements / 4 / inner, 2 * ranges.positions()),
            bands = ceil_div(length, height);
  parallel_ranges<Scratch>(
      threads, x.outer * bands, x.size() + y.size(), [&](Scratch& scratch, Int a, Int b) {
        for (Int unit = a; unit < b; ++unit) {
          const Int item = unit / bands, top = unit % bands * height,
                    bottom = std::min(top + height, length);
          T* band = x.as<T>() + (item * length + top) * inner;
          float* sums = std::is_same_v<T, float> ? reinterpret_cast<float*>(band)
                                                 : scratch.get(height * inner);
          clear(sums, (bottom - top) * inner);
          const Sequence sequence(ranges, spacing, item, length);
          sequence.for_readers(top, bottom, count, [&](Int output) JAXPAD_ALWAYS {
            const Range r = sequence[output];
            const T* from = y.as<T>() + (item * count + output) * inner;
            const Int end = std::min(r.first + r.taps * step, bottom);
            const float scale = 1.f / r.value;
            for (Int at = r.first < top ? r.first + ceil_div(top - r.first, step) * step : r.first;
                 at < end; at += step) {
              float* to = sums + (at - top) * inner;
              for_vectors(inner, [&](Int c, Int lanes) JAXPAD_ALWAYS {
                store(to + c, load(to + c, lanes) + scale * load(from + c, lanes), lanes);
              });
            }
          });
          if constexpr (!std::is_same_v<T, float>) copy(band, sums, (bottom - top) * inner);
        }
      });
}

template <class T, class Number>
void maximum(const Threads& threads, const Array& ranges, const Spacing& spacing, float no_tap,
             const Array& x, const Array& y, Number* numbers) {
  const Int pitch = spacing.steps.position * x.inner, step = spacing.steps.number;
  const T* in = x.as<T>();
  T* out = y.as<T>();
  for_outputs(threads, ranges, spacing, x, y, [=](Range r, Int from, Int to, Int n) JAXPAD_ALWAYS {
    const Winner start =
        r.taps > 0 ? Winner{splat(kLowest), splat(r.value)} : Winner{Vec{}, splat(no_tap)};
    for_vector_groups(n, [&](auto count, Int c, Int lanes) JAXPAD_ALWAYS {
      Winner winners[count];
      JAXPAD_UNROLL
      for (Winner& winner : winners) winner = start;
      for (Int t = 0; t < r.taps; ++t) {
        const Vec number = splat(r.value + t * step);
        JAXPAD_UNROLL
        for (Int v = 0; v < count.value; ++v)
          winners[v].meet(stream(in + from + t * pitch + c + v * kLanes, lanes), number);
      }
      JAXPAD_UNROLL
      for (Int v = 0; v < count.value; ++v) {
        store(out + to + c + v * kLanes, winners[v].value, lanes);
        if (numbers) store(numbers + to + c + v * kLanes, winners[v].number, lanes);
      }
    });
  });
}

}  // namespace

void sequence_stencil(const Threads& threads, const Array& ranges, const Array& x,
                      const Spacing& spacing, bool transposed, const Array& y) {
  check(ranges, spacing, x, y);
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    (transposed ? spread<T> : sum<T>)(threads, ranges, spacing, x, y);
  });
}

void sequence_max(const Threads& threads, const Array& ranges, const Array& x,
                  const Spacing& spacing, Int no_tap, const Array& y, const Array* numbers) {
  check(ranges, spacing, x, y);
  require(!numbers || numbers->size() == y.size(), "the numbers do not fit the output");
  with_float_type(x.type, [&](auto type) {
    with_number_type(numbers ? numbers->type : Type::kUInt8, [&](auto number) {
      maximum<decltype(type)>(threads, ranges, spacing, no_tap, x, y,
                              numbers ? numbers->as<decltype(number)>() : nullptr);
    });
  });
}

}  // namespace jaxpad
