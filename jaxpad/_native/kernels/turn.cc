// Moving the channels from first to last, or back.
#include "kernels.h"
#include "matrix.h"
#include "parallel.h"

namespace jaxpad {

void turn(const Threads& threads, const Array& x, const Array& y) {
  const Int rows = x.positions(), columns = x.inner;
  require(y.type == x.type && y.outer == x.outer && y.positions() == columns && y.inner == rows,
          "the arrays do not fit together");
  // A tile stays in the cache. It is square, unless the matrix is narrow.
  const Int height = std::max<Int>(4096 / columns / kLanes * kLanes, 64),
            down = ceil_div(rows, height);
  const Int width = std::max<Int>(4096 / rows / kLanes * kLanes, 64),
            across = ceil_div(columns, width);
  with_float_type(x.type, [&](auto type) {
    using T = decltype(type);
    parallel_ranges<NoState>(
        threads, x.outer * down * across, x.size(), [&](NoState, Int a, Int b) {
          for (Int tile = a; tile < b; ++tile) {
            const Int item = tile / down / across * rows * columns;
            const Int row = tile / across % down * height, column = tile % across * width;
            copy_turned(y.as<T>() + item + column * rows + row, rows,
                        x.as<T>() + item + row * columns + column, columns,
                        std::min(height, rows - row), std::min(width, columns - column));
          }
        });
  });
}

}  // namespace jaxpad
