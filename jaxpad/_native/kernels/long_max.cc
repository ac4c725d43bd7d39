// The maximum of long regions on one axis. A vector holds neighbouring taps, and needs no table.
#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace jaxpad {
namespace {

// Searches `taps` taps, `period` elements apart, in at most `kLanes` channels.
template <class T, class Found>
JAXPAD_INLINE void search(const T* x, Int taps, Int period, Int channels, Found found) {
  const Int each = std::max<Int>(kLanes / period, 1), elements = (taps - 1) * period + channels;
  Vec best = splat(kLowest), firsts{};  // `firsts` holds the bits of integers.
  for (Int tap = 0; tap < taps; tap += each) {
    const Int left = elements - tap * period;
    Vec value = load(x + tap * period, left);
    if (left < kLanes)
      value = select(greater_or_nan(splat(left), __builtin_convertvector(kLaneNumbers, Vec)), value,
                     splat(kLowest));
    const Mask wins = greater_or_nan(value, best);
    best = select(wins, value, best), firsts = select(wins, Vec(IntVec{} + int(tap)), firsts);
  }
  for (Int channel = 0; channel < channels; ++channel) {
    float winner = best[channel];
    Int number = IntVec(firsts)[channel];
    for (Int i = 1; i < std::min(each, taps); ++i) {
      const float value = best[channel + i * period];
      const Int tap = IntVec(firsts)[channel + i * period] + i;
      const bool wins = value != value ? winner == winner || tap > number
                                       : value > winner || (value == winner && tap < number);
      if (wins) winner = value, number = tap;
    }
    found(channel, winner, number);
  }
}

}  // namespace

void long_max(const Threads& threads, const Array& x, const Regions& r, const Array& y,
              const Array& numbers) {
  const Int length = x.positions(), count = y.positions(), inner = x.inner;
  require(x.outer == y.outer && inner == y.inner && x.type == y.type &&
              numbers.size() == y.size() && numbers.type == Type::kInt32,
          "the arrays do not fit together");
  for (Int n : {r.size, r.dilation, r.denominator, length, count, inner}) require_small(n, 1);
  for (Int n : {r.numerator, r.before}) require_small(n, 0);
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    parallel_ranges<NoState>(threads, y.outer * count, x.size(), [&](NoState, Int a, Int b) {
      for (Int unit = a; unit < b; ++unit) {
        const Int region = unit % count, origin = region * r.numerator / r.denominator - r.before;
        const Int stop =
            r.denominator > 1 ? ceil_div((region + 1) * r.numerator, r.denominator) : length;
        const Int first = ceil_div(std::max<Int>(-origin, 0), r.dilation);
        const Int taps =
            std::min(r.size, ceil_div(std::min(stop, length) - origin, r.dilation)) - first;
        require(taps > 0, "a region is empty");
        const T* from = x.as<T>() + (unit / count * length + origin + first * r.dilation) * inner;
        for (Int c = 0; c < inner; c += kLanes) {
          search(from + c, taps, r.dilation * inner, std::min(inner - c, kLanes),
                 [&](Int i, float value, Int tap) {
                   store(y.as<T>() + unit * inner + c + i, splat(value), 1);
                   numbers.as<std::int32_t>()[unit * inner + c + i] = first + tap;
                 });
        }
      }
    });
  });
}

}  // namespace jaxpad
