// Reading at, and adding onto, one numbered tap of each region.
#include <utility>
#include <vector>

#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace jaxpad {
namespace {

constexpr Int kNowhere = -(Int{1} << 62);

JAXPAD_INLINE bool is_below(Int value, Int limit) {
  return std::uint64_t(value) < std::uint64_t(limit);
}

// Finds the offset within an item that each output's number points to. It may be outside the item.
class Pointers {
 public:
  Pointers(const Array& x, const Array& numbers, const AllRegions& regions, const Array& y)
      : x_(x), y_(y), regions_(regions), is_flat_(regions[2].size == 0) {
    require(
        x.outer == y.outer && x.inner == y.inner && x.type == y.type && numbers.size() == y.size(),
        "the arrays do not fit together");
    if (is_flat_) {
      require_small(x.inner);
      regions_.fill({0, 0, 0, 1, 0});
      return;
    }
    offsets_ = {0};
    for (int axis = 0; axis < kRank; ++axis) {
      const Regions& r = regions[axis];
      for (Int number : {r.size, r.dilation, r.denominator}) require_small(number, 1);
      for (Int number : {r.numerator, r.before, y.spatial[axis]}) require_small(number, 0);
      const Int span =
          y.spatial[axis] * r.numerator / r.denominator + r.size * r.dilation + r.before;
      require(double(span) * pitch(axis) < 0x1p56 && offsets_.size() * r.size <= 1 << 24,
              "the regions are too large");
      std::vector<Int> longer;
      for (Int offset : offsets_) {
        for (Int t = 0; t < r.size; ++t) longer.push_back(offset + t * r.dilation * pitch(axis));
      }
      offsets_ = std::move(longer);
    }
    offsets_.resize(std::max<Int>(offsets_.size(), 256), kNowhere);  // No byte needs a check.
  }

  Int pitch(int axis) const {
    return axis == 2 ? x_.inner : x_.spatial[axis + 1] * pitch(axis + 1);
  }
  Int extent(int axis) const {
    return is_flat_ ? x_.spatial[axis] : (regions_[axis].size - 1) * regions_[axis].dilation + 1;
  }

  // The first region on `axis` whose tap 0 is at `position` or later.
  Int first_from(int axis, Int position) const {
    const Regions& r = regions_[axis];
    if (position + r.before <= 0) return 0;
    if (r.numerator == 0) return y_.spatial[axis];
    const double estimate = double(position + r.before) * r.denominator / r.numerator;
    if (estimate > y_.spatial[axis]) return y_.spatial[axis];
    return std::min(ceil_div((position + r.before) * r.denominator, r.numerator), y_.spatial[axis]);
  }

  // Calls `body(output, input)` with offsets in an item, for the regions from `begin` to `end`.
  template <class Number, class Body>
  JAXPAD_INLINE void for_each(const Number* numbers, Ints begin, Ints end, Body body) const {
    const Int inner = x_.inner, size = offsets_.size();
    const Int* offsets = offsets_.data();
    if (is_flat_) return walk(begin, end, [=](Int y, Int x) { body(y, x + numbers[y] * inner); });
    walk(begin, end, [=](Int y, Int x) {
      const Int number = numbers[y];
      body(y, sizeof(Number) == 1 || is_below(number, size) ? x + offsets[number] : kNowhere);
    });
  }

 private:
  static JAXPAD_INLINE Int origin(const Regions& r, Int region) {
    const Int scaled = region * r.numerator;
    return (r.denominator == 1 ? scaled : scaled / r.denominator) - r.before;
  }

  template <class Body>
  JAXPAD_INLINE void walk(Ints begin, Ints end, Body body) const {
    const Regions width = regions_[2];
    const Int inner = x_.inner, plane = pitch(0), line = pitch(1);
    for (Int d = begin[0]; d < end[0]; ++d) {
      for (Int h = begin[1]; h < end[1]; ++h) {
        const Int y = (d * y_.spatial[1] + h) * y_.spatial[2] * inner;
        const Int x = origin(regions_[0], d) * plane + origin(regions_[1], h) * line;
        if (inner == 1 && width.denominator == 1) {
          Int corner = x + origin(width, begin[2]);
          for (Int w = begin[2]; w < end[2]; ++w, corner += width.numerator) body(y + w, corner);
          continue;
        }
        for (Int w = begin[2]; w < end[2]; ++w) {
          const Int output = y + w * inner, corner = x + origin(width, w) * inner;
          for (Int c = 0; c < inner; ++c) body(output + c, corner + c);
        }
      }
    }
  }

  Array x_, y_;
  AllRegions regions_;
  bool is_flat_;
  std::vector<Int> offsets_;
};

// Tasks divide an item along its first axis that is longer than 1.
int leading_axis(const Array& a) { return a.spatial[0] > 1 ? 0 : a.spatial[1] > 1 ? 1 : 2; }

template <class T, class Number>
void pick_as(const Threads& threads, const Pointers& pointers, const Array& x,
             const Number* numbers, const Array& y) {
  const int axis = leading_axis(y);
  const Int length = y.spatial[axis], inputs = x.size() / x.outer, outputs = y.size() / y.outer;
  parallel_ranges<NoState>(threads, y.outer * length, 4 * y.size(), [&](NoState, Int a, Int b) {
    for (Int item = a / length; item * length < b; ++item) {
      Ints begin{}, end = y.spatial;
      begin[axis] = std::max<Int>(a - item * length, 0);
      end[axis] = std::min(b - item * length, length);
      const T* from = x.as<T>() + item * inputs;
      T* to = y.as<T>() + item * outputs;
      pointers.for_each(numbers + item * outputs, begin, end, [=](Int output, Int input) {
        to[output] = is_below(input, inputs) ? from[input] : T{};
      });
    }
  });
}

// A task owns a band of the input, which stays in the cache, and visits the regions that touch it.
template <class T, class Number>
void place_as(const Threads& threads, const Pointers& pointers, const Array& y,
              const Number* numbers, const Array& x) {
  const int axis = leading_axis(x);
  const Int length = x.spatial[axis], pitch = pointers.pitch(axis), extent = pointers.extent(axis);
  Int height = std::max(2 * kTaskElements / pitch, 8 * extent);
  if (x.size() > 4 * kTaskElements)
    height = std::min(height, ceil_div(length, ceil_div(threads.count, x.outer)));
  const Int bands = ceil_div(length, height), outputs = y.size() / y.outer;
  const Int work = x.size() + 4 * y.size();
  parallel_ranges<Scratch>(threads, x.outer * bands, work, [&](Scratch& scratch, Int a, Int b) {
    for (Int unit = a; unit < b; ++unit) {
      const Int item = unit / bands, top = unit % bands * height;
      const Int bottom = std::min(top + height, length), size = (bottom - top) * pitch;
      Ints begin{}, end = y.spatial;
      begin[axis] = pointers.first_from(axis, top - extent + 1);
      end[axis] = pointers.first_from(axis, bottom);

      T* band = x.as<T>() + (item * length + top) * pitch;
      float* sums = std::is_same_v<T, float> ? reinterpret_cast<float*>(band) : scratch.get(size);
      clear(sums, size);
      const T* from = y.as<T>() + item * outputs;
      const Int skipped = top * pitch;
      pointers.for_each(numbers + item * outputs, begin, end, [=](Int output, Int input) {
        if (is_below(input - skipped, size)) sums[input - skipped] += to_float(from[output]);
      });
      if constexpr (!std::is_same_v<T, float>) copy(band, sums, size);
    }
  });
}

}  // namespace

void pick(const Threads& threads, const Array& x, const Array& numbers, const AllRegions& regions,
          const Array& y) {
  const Pointers pointers(x, numbers, regions, y);
  with_number_type(numbers.type, [&](auto number) {
    const auto run = [&](auto type) {
      pick_as<decltype(type)>(threads, pointers, x, numbers.as<decltype(number)>(), y);
    };
    const bool is_integer = x.type == Type::kUInt8 || x.type == Type::kInt32;
    is_integer ? with_number_type(x.type, run) : with_float_type(x.type, run);
  });
}

void place(const Threads& threads, const Array& y, const Array& numbers, const AllRegions& regions,
           const Array& x) {
  const Pointers pointers(x, numbers, regions, y);
  with_number_type(numbers.type, [&](auto number) {
    with_float_type(x.type, [&](auto type) {
      place_as<decltype(type)>(threads, pointers, y, numbers.as<decltype(number)>(), x);
    });
  });
}

void last_writers(const Threads& threads, const Array& numbers, Int positions,
                  const Array& result) {
  require(numbers.type == Type::kInt32 && result.type == Type::kInt32 &&
              numbers.size() == result.size(),
          "the arrays do not fit together");
  require_small(positions, 0), require_small(numbers.inner);
  const Int inner = numbers.inner, each = numbers.size() / numbers.outer, work = 4 * numbers.size();
  parallel_ranges<Scratch>(threads, numbers.outer, work, [&](Scratch& scratch, Int a, Int b) {
    std::uint8_t* is_taken = scratch.get<std::uint8_t>(positions * inner);
    const std::int32_t* from = numbers.as<std::int32_t>();
    std::int32_t* to = result.as<std::int32_t>();
    const Int channels = inner, limit = positions;  // Copies that a store of bytes cannot alias.
    for (Int item = a; item < b; ++item) {
      std::fill_n(is_taken, limit * channels, 0);
      for (Int i = (item + 1) * each - channels, first = item * each; i >= first; i -= channels) {
        for (Int c = 0; c < channels; ++c) {
          const Int number = from[i + c];
          const bool is_last =
              is_below(number, limit) && !std::exchange(is_taken[number * channels + c], 1);
          to[i + c] = is_last ? number : -1;
        }
      }
    }
  });
}

}  // namespace jaxpad
