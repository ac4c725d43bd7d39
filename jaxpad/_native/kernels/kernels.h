// The kernels. Each checks its arguments, and throws before it would leave a buffer.
#pragma once

#include <optional>

#include "base.h"

namespace jaxpad {

// A stencil along one axis, as `Table` in _plan/table.py describes it.
struct Table {
  List<std::int32_t> ends, positions;
  List<float> weights, divisors;
  Int head, block, repeats, advance;
};
using Tables = std::array<Table, kRank>;

// Tap t of region r is at r * numerator / denominator - before + t * dilation.
// A size of 0 on every axis makes a tap's number a flat position.
struct Regions {
  Int size, dilation, numerator, denominator, before;
};
using AllRegions = std::array<Regions, kRank>;

// What lies past the ends of a grid, as `Border` in _plan/border.py describes it.
enum class Mode { kConstant, kReflect, kSymmetric, kEdge, kWrap };

// Tap t of coarse position i is at the fine position i * stride + t * dilation - before.
struct Window {
  Int size, stride, dilation, before;
  Mode mode;
};
using Windows = std::array<Window, kRank>;

// What one task takes on, as `Blocking` in _native/blocking.py describes it.
struct Blocking {
  Int items;
  Ints box;
  Int groups, channels, columns, parts;
  bool pairs, matrix_unit;
};

// Winograd's form for one axis makes `outputs` results of `taps` taps at once.
struct Form {
  Int outputs, taps;
};

// Steps and their operands, as steps.h describes them.
struct Program {
  Array table;
  std::vector<Array> grids, lines;
};

// The kernel's five axes are (stacks * depth, height, width, within, across): `within` runs over
// the channels of one group, and `across` over those of all groups. Each stack has its own items.
struct Convolution {
  Array coarse, fine, kernel;
  const Array* sizes;  // Null, or per item the lengths of the coarse grid and of the fine one.
  const Array* bias;   // Null, or per stack an entry for each channel of the grid that is made.
  std::optional<Program> epilogue;
  const Array* packed;  // Null, or the weights as the kernel's `pack` function has laid them out.
  Windows windows;
  Int groups, stacks;
  bool upsamples;         // Whether the fine grid is made from the coarse one.
  bool transpose_kernel;  // If not, the window is mirrored, and `across` is the fine grid's.
  bool channels_first;    // Whether a grid's inner axis lies before its spatial ones in memory.
  Blocking blocking;
  Form height, width;
};

void stencil(const Threads&, const Array& x, const Tables&, const Array& y);

// The weights of the tables hold each tap's share of its number. `numbers` may be null. A region
// without taps gives 0, and the number `no_tap`.
void window_max(const Threads&, const Array& x, const Tables&, const Array& y, const Array* numbers,
                Int no_tap = 0);

// One axis. With a denominator, the regions are bins, which end where the next has begun.
void long_max(const Threads&, const Array& x, const Regions&, const Array& y, const Array& numbers);

void pick(const Threads&, const Array& x, const Array& numbers, const AllRegions&, const Array& y);
void place(const Threads&, const Array& y, const Array& numbers, const AllRegions&, const Array& x);
void last_writers(const Threads&, const Array& numbers, Int positions, const Array& result);

// Along one axis, output o of an item weighs the positions from first[o] on, as `Bands` in
// _arrays/bands.py describes it. Each item's bands serve an equal share of the outer axis.
struct Bands {
  Array first, weights;
};

// Bytes are rounded and saturated: if `saturates`, after the columns as well as at the end.
void bands(const Threads&, const Array& x, const Bands& rows, const Bands& columns, bool transposed,
           bool saturates, const Array& y);

// The Euclidean norms, and their gradient for `cotangent`.
void window_norm(const Threads&, const Array& x, const Windows&, const Array& norms);
void norm_gradient(const Threads&, const Array& cotangent, const Array& x, const Array& norms,
                   const Windows&, const Array& result);

// Whether this CPU has Intel's AMX, and the system lets this process use it.
bool has_matrix_unit();

// Four ways to make one grid from the other, and to make the kernel from both.
void dense(const Threads&, const Convolution&);
void dense_gradient(const Threads&, const Convolution&);
void winograd(const Threads&, const Convolution&);
void winograd_gradient(const Threads&, const Convolution&);
void depthwise(const Threads&, const Convolution&);
void depthwise_gradient(const Threads&, const Convolution&);
void planes(const Threads&, const Convolution&);
void planes_gradient(const Threads&, const Convolution&);

// They fill `packed` for a call that has the same fields. Its rows are the shares of job.h.
void dense_pack(const Threads&, const Convolution&);
void winograd_pack(const Threads&, const Convolution&);

// A line has an entry for each of the result's outer places or for all, and likewise for the inner.
void pointwise(const Threads&, const Program&, const Array& y);

// Sums `x` over its spatial axes, and over each of as many runs of items as `sums` has.
void channel_sums(const Threads&, const Array& x, const Array& sums);

// Likewise sums `weights`, and `weights * (x - centres)`. There is a centre for each sum.
void moments(const Threads&, const Array& weights, const Array& x, const Array& centres,
             const Array& sums, const Array& products);

enum class Method { kNearest, kLinear, kCubic };

enum class Frame { kPixels, kMoves, kCorners, kEdges };  // See _plan/sampling.py.

struct SampledAxis {
  Mode mode;
  bool is_picked;  // Its positions are whole, and read one tap whatever the method is.
};

// Each item has a list of positions, with an entry for each of the grid's last few axes.
struct Sampling {
  Array grid, positions, samples;
  Method method;
  std::array<SampledAxis, kRank> axes;
  Frame frame;
  float cubic_coefficient;
  bool channels_first;  // In the grid and in the samples.
};

// They make the samples; and, from a cotangent in their place, the grid's gradient or the
// positions'.
void sample(const Threads&, const Sampling&);
void sample_spread(const Threads&, const Sampling&);
void sample_slopes(const Threads&, const Sampling&, const Array& slopes);

// An output reads `taps` positions from `first` on.
struct Range {
  std::int32_t first, taps;
  std::int32_t value;  // A sum's divisor, or the number of a maximum's first tap.
};

// As _Splice in streaming/_splice.py describes it.
struct Splice {
  Int start, position, each, column;
};
void splice(const Threads&, const Array& past, const Array& fresh, const Array& seen,
            const Array& ends, const Splice&, const Array& y);

// From one tap of a range to the next.
struct TapSteps {
  Int position, number;
};
using AllSteps = std::array<TapSteps, kRank>;

// `ranges` has a range for each item, axis and output, as _native/items.py lays them out.
void item_stencil(const Threads&, const Array& ranges, const Array& x, const AllSteps&,
                  bool transposed, const Array& y);
void item_max(const Threads&, const Array& ranges, const Array& x, const AllSteps&, Int no_tap,
              const Array& y, const Array* numbers);

struct Spacing {
  TapSteps steps;
  Int stride;
};

// For one axis. An item has a range whose `taps` is its number of outputs, then the ranges of its
// first few outputs, and then those of as many last ones.
void sequence_stencil(const Threads&, const Array& ranges, const Array& x, const Spacing&,
                      bool transposed, const Array& y);
void sequence_max(const Threads&, const Array& ranges, const Array& x, const Spacing&, Int no_tap,
                  const Array& y, const Array* numbers);

}  // namespace jaxpad
