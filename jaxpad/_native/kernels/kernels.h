// The kernels. Each checks its arguments, and throws before it would leave a buffer.
#pragma once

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

// One axis of one pass of a convolution, as `Sweep` in _native/passes.py describes it.
struct Sweep {
  Int count;
  Int start, step, taps, tap_step;
  Int first, stride, phases, phase_step;
  Int kernel_first, kernel_tap_step, kernel_phase_step;
};
using Pass = std::array<Sweep, kRank>;

// A kernel of shape (*window, channels of one group, channels of all groups).
struct Weights {
  void* data;
  Type type;
  Ints window;
  Int within, across, groups;
  bool source_is_last;  // Whether the last axis has the channels of the first grid.

  Int size() const { return window[0] * window[1] * window[2] * within * across; }
};

// Tap t of coarse position i is at the fine position i * stride + t * dilation - before.
struct Window {
  Int stride, dilation, before;
};

// With `channels_first`, a grid's inner axis lies before its spatial ones in memory.
struct Geometry {
  std::array<Window, kRank> windows;
  bool upsamples, is_mirrored, channels_first;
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

// With `has_gaps`, the passes leave out some of `y`, which is then zero.
void correlate(const Threads&, const Array& x, const Weights&, List<Pass>, bool has_gaps,
               const Array& y);

// `pass` is the one that takes `fine` to `coarse`.
void kernel_gradient(const Threads&, const Array& fine, const Array& coarse, const Pass& pass,
                     const Weights& result);

void narrow_correlate(const Threads&, const Array& x, const Weights&, const Geometry&,
                      const Array& y);
void narrow_kernel_gradient(const Threads&, const Array& fine, const Array& coarse, const Geometry&,
                            const Weights& result);

// An output reads `taps` positions from `first` on.
struct Range {
  std::int32_t first, taps;
  std::int32_t value;  // A sum's divisor, or the number of a maximum's first tap.
};

// From one tap of a range to the next.
struct Steps {
  Int position, number;
};
using AllSteps = std::array<Steps, kRank>;

// `ranges` has a range for each item, axis and output, as _native/items.py lays them out.
void item_stencil(const Threads&, const Array& ranges, const Array& x, const AllSteps&,
                  bool transposed, const Array& y);
void item_max(const Threads&, const Array& ranges, const Array& x, const AllSteps&, Int no_tap,
              const Array& y, const Array* numbers);

struct Spacing {
  Steps steps;
  Int stride;
};

// For one axis. An item has a range whose `taps` is its number of outputs, then the ranges of its
// first few outputs, and then those of as many last ones.
void sequence_stencil(const Threads&, const Array& ranges, const Array& x, const Spacing&,
                      bool transposed, const Array& y);
void sequence_max(const Threads&, const Array& ranges, const Array& x, const Spacing&, Int no_tap,
                  const Array& y, const Array* numbers);

// Swaps the spatial axes, taken as one, with the inner axis.
void turn(const Threads&, const Array& x, const Array& y);

}  // namespace jaxpad
