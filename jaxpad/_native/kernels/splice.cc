// Some frames of a stream's value, from those that it has kept and those that it has just made.
#include <algorithm>
#include <cstring>

#include "kernels.h"
#include "parallel.h"

namespace jaxpad {
namespace {

constexpr Int kFar = Int{1} << 30;  // As FAR in streaming/_moment.py.

template <class T>
void splice_rows(const Threads& threads, const Array& past, const Array& fresh, const Array& seen,
                 const Array& ends, const Splice& plan, const Array& y) {
  const Int kept = past.positions(), count = y.positions(), inner = y.inner;
  const Int rows_of_an_item = y.outer / seen.size();
  const auto splice_row = [&](Int row) {
    Int first = 0, stop = count;  // The frames that lie within the signal.
    if (plan.column >= 0) {
      const Int item = row / rows_of_an_item;
      const Int periods = std::clamp<Int>(seen.as<std::int32_t>()[item], 0, kFar / plan.each);
      const Int end = ends.as<std::int32_t>()[item * ends.inner + plan.column];
      first = std::clamp<Int>(-periods * plan.each - plan.position, 0, count);
      stop = std::clamp<Int>(end - plan.position, first, count);
    }
    const Int seam = std::clamp(kept - plan.start, first, stop);
    T* to = y.as<T>() + row * count * inner;
    const auto copy = [&](const Array& from, Int shift, Int begin, Int end) {
      if (begin == end) return;
      const T* frames = from.as<T>() + (row * from.positions() + begin + shift) * inner;
      std::memcpy(to + begin * inner, frames, (end - begin) * inner * sizeof(T));
    };
    std::fill(to, to + first * inner, T{});
    copy(past, plan.start, first, seam);
    copy(fresh, plan.start - kept, seam, stop);
    std::fill(to + stop * inner, to + count * inner, T{});
  };
  parallel_ranges<NoState>(threads, y.outer, y.size() / 8, [&](NoState&, Int begin, Int end) {
    for (Int row = begin; row < end; ++row) splice_row(row);
  });
}

}  // namespace

void splice(const Threads& threads, const Array& past, const Array& fresh, const Array& seen,
            const Array& ends, const Splice& plan, const Array& y) {
  for (const Array* x : {&past, &fresh})
    require(x->type == y.type && x->outer == y.outer && x->inner == y.inner, "frames do not fit");
  require(seen.type == Type::kInt32 && ends.type == Type::kInt32, "the clocks must be int32");
  require(y.outer % seen.size() == 0 && ends.size() == seen.size() * ends.inner,
          "the clocks do not fit");
  require_small(plan.start, 0);
  require_small(plan.each, 1);
  require_small(plan.position);
  require(plan.start + y.positions() <= past.positions() + fresh.positions(), "too few frames");
  require(plan.column < ends.inner, "there is no such end");
  with_float_type(y.type, [&](auto element) {
    splice_rows<decltype(element)>(threads, past, fresh, seen, ends, plan, y);
  });
}

}  // namespace jaxpad
