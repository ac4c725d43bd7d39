// The sums of a bias's gradient, and of a norm. Rows are summed in parts of a fixed size, against
// drift.
#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace jaxpad {
namespace {

constexpr Int kPartElements = 64 * 1024, kRowsAtOnce = 8, kLongestRow = 2048;

// Goes through `count` elements as rows of `width`. `add(rows, first, i, lanes)` takes the vector
// `i` of a constant number of rows, which start at the element `first`.
template <class Add>
JAXPAD_INLINE void for_rows(Int width, Int count, Add add) {
  Int first = 0;
  for (; first + kRowsAtOnce * width <= count; first += kRowsAtOnce * width) {
    for_vectors(width, [&](Int i, Int lanes) JAXPAD_ALWAYS {
      add(std::integral_constant<Int, kRowsAtOnce>(), first, i, lanes);
    });
  }
  for (; first < count; first += width) {
    for_vectors(std::min(width, count - first), [&](Int i, Int lanes) JAXPAD_ALWAYS {
      add(std::integral_constant<Int, 1>(), first, i, lanes);
    });
  }
}

JAXPAD_INLINE void add_onto(float* sums, Vec v, Int lanes) {
  store(sums, load(sums, lanes) + v, lanes);
}

template <class T>
void add_rows(float* sums, Int width, const T* from, Int count) {
  for_rows(width, count, [&](auto rows, Int first, Int i, Int lanes) JAXPAD_ALWAYS {
    Vec sum{};
    JAXPAD_UNROLL
    for (Int row = 0; row < decltype(rows)::value; ++row)
      sum += load(from + first + row * width + i, lanes);
    add_onto(sums + i, sum, lanes);
  });
}

// Some of the pixels of one run of items. A row is as many pixels as fill whole vectors.
struct Part {
  Int run, first, count, width;
};

// `add_part(rows, part)` adds a part onto one row for each of the `results`. A spare row follows.
template <class T, class AddPart>
void sum_in_parts(const Threads& threads, const Array& x, const std::vector<Array>& results,
                  AddPart add_part) {
  const Int channels = x.inner, runs = results[0].size() / channels, kinds = results.size();
  for (const Array& sums : results) {
    require(sums.type == x.type && sums.size() == runs * channels && x.outer % runs == 0,
            "the sums do not fit");
  }
  const Int width = channels < 8 * kLanes ? channels * kLanes : channels;
  const Int length = x.size() / runs, each = round_up(kPartElements, kRowsAtOnce * width);
  const Int parts = ceil_div(length, each), tasks = runs * parts;
  std::vector<float> partial(kinds * tasks * channels);
  const auto sum_parts = [&](Scratch& scratch, Int begin, Int end) {
    float* rows = scratch.get((kinds + 1) * width);
    for (Int task = begin; task < end; ++task) {
      const Int run = task / parts, first = task % parts * each;
      clear(rows, kinds * width);
      add_part(rows, Part{run, run * length + first, std::min(each, length - first), width});
      for (Int k = 0; k < kinds; ++k)
        add_rows(&partial[(k * tasks + task) * channels], channels, rows + k * width, width);
    }
  };
  parallel_ranges<Scratch>(threads, tasks, x.size() * kinds / 4, sum_parts);

  std::vector<float> total(channels);
  for (Int k = 0; k < kinds; ++k) {
    for (Int run = 0; run < runs; ++run) {
      const float* of_run = &partial[(k * tasks + run * parts) * channels];
      clear(total.data(), channels);
      add_rows(total.data(), channels, of_run, parts * channels);
      copy(results[k].as<T>() + run * channels, total.data(), channels);
    }
  }
}

// The moments of short runs of neighbours, as a layer norm has them.
void moments_of_rows(const Threads& threads, const Array& weights, const Array& x,
                     const Array& centres, const Array& sums, const Array& products) {
  const Int rows = sums.size(), length = x.size() / rows;
  require(products.size() == rows && rows * length == x.size(), "the sums do not fit");
  parallel_ranges<NoState>(threads, rows, x.size() / 2, [&](NoState, Int begin, Int end) {
    for (Int row = begin; row < end; ++row) {
      const float *factors = weights.as<float>() + row * length,
                  *values = x.as<float>() + row * length;
      const Vec centre = splat(centres.as<float>()[row]);
      Vec sum{}, product{};
      for_vectors(length, [&](Int i, Int lanes) JAXPAD_ALWAYS {
        const Vec factor = load(factors + i, lanes);
        const Vec term = factor * (load(values + i, lanes) - centre);
        sum += factor;
        product += lanes == kLanes ? term : Vec(IntVec(term) & (kLaneNumbers < int(lanes)));
      });
      sums.as<float>()[row] = sum_lanes(sum);
      products.as<float>()[row] = sum_lanes(product);
    }
  });
}

}  // namespace

void channel_sums(const Threads& threads, const Array& x, const Array& sums) {
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    sum_in_parts<T>(threads, x, {sums}, [&](float* row, const Part& part) {
      add_rows(row, part.width, x.as<T>() + part.first, part.count);
    });
  });
}

void moments(const Threads& threads, const Array& weights, const Array& x, const Array& centres,
             const Array& sums, const Array& products) {
  for (const Array& array : {weights, x, centres, sums, products})
    require(array.type == Type::kFloat32, "moments are of float32");
  require(weights.size() == x.size() && centres.size() == sums.size(), "the operands do not fit");
  if (x.inner == 1 && x.size() <= kLongestRow * sums.size())
    return moments_of_rows(threads, weights, x, centres, sums, products);
  const Int channels = x.inner;
  sum_in_parts<float>(threads, x, {sums, products}, [&](float* rows, const Part& part) {
    const Int width = part.width;
    const float* factors = weights.as<float>() + part.first;
    const float* values = x.as<float>() + part.first;
    float* row_of_centres = rows + 2 * width;
    for (Int i = 0; i < width; i += channels)
      copy(row_of_centres + i, centres.as<float>() + part.run * channels, channels);

    for_rows(width, part.count, [&](auto count, Int first, Int i, Int lanes) JAXPAD_ALWAYS {
      const Vec centre = load(row_of_centres + i, lanes);
      Vec sum{}, product{};
      JAXPAD_UNROLL
      for (Int row = 0; row < decltype(count)::value; ++row) {
        const Int at = first + row * width + i;
        const Vec factor = load(factors + at, lanes);
        sum += factor;
        product += factor * (load(values + at, lanes) - centre);
      }
      add_onto(rows + i, sum, lanes);
      add_onto(rows + width + i, product, lanes);
    });
  });
}

}  // namespace jaxpad
