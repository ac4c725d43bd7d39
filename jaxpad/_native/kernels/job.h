// One call of a convolution, cut into tasks. Every kernel works from this.
//
// Both directions make a target grid from a source grid, a block at a time. On each axis, block b
// has `stride` phases, and a tap adds
//     source[b * step + shift] * kernel[index]   to   target[origin + b * stride + phase].
// A window of 3 taps with a stride of 2 and one position of padding gives:
//     downwards: step 2, stride 1, and (index, phase, shift) = (0, 0, -1), (1, 0, 0), (2, 0, 1);
//     upwards:   step 1, stride 2, and (index, phase, shift) = (1, 0, 0), (2, 1, 0), (0, 1, 1).
// The kernel's gradient walks downwards, and reads the target instead of writing it.
//
// The source's channels are called channels, and the target's columns.
#pragma once

#include "epilogue.h"
#include "grid.h"
#include "parallel.h"
#include "tile.h"

namespace jaxpad {

struct Term {
  Int index;   // In the kernel's window, flattened.
  Ints shift;  // From the corner of the source's region.
};

struct Phase {
  Ints offset;
  std::vector<Term> taps;  // In the order of their shifts.
};

// The part of the kernel that a task works with. It has several groups only if they are whole.
struct Share {
  Int stack;
  Span groups, channels, columns;

  bool operator==(const Share& s) const {
    return stack == s.stack && groups.first == s.groups.first &&
           channels.first == s.channels.first && columns.first == s.columns.first;
  }
};

class Job {
 public:
  // Boxes are whole `units` of blocks, and reach `overhang` further than the last tap.
  // `finishes_early` is as in epilogue.h.
  explicit Job(const Convolution&, bool finishes_early = false, Ints units = {1, 1, 1},
               Ints overhang = {});

  Grid source, target;
  const Blocking blocking;
  const Int groups, channels, columns;  // The last two count within one group.
  const bool channels_first;
  Int taps;
  Ints steps, strides;
  Ints reach;  // How much longer the source's region is than its last block's start.
  std::vector<Phase> phases;

  // What a box of blocks reads and writes. Pixels are padded to a multiple of `lanes`.
  Region source_region(const Box&, const Share&, Int lanes = 1) const;
  Region target_region(const Box&, const Share&, Int lanes = 1) const;

  // Without the blocks that lie past every item. A count may become 0.
  Box live_part(Box) const;

  // How many blocks of an item are results. The others only fill a unit, or lie past the item.
  Ints wanted_blocks(Int item) const;

  // Calls `body(part)` for parts that make up a box. If most of it can be read in place, the strips
  // that meet a border are parts of their own.
  template <class Body>
  void for_parts(Box box, const Share& share, Body body) const {
    const Box inner = inner_part(box);
    if (2 * product(inner.counts) < product(box.counts) ||
        !source.is_in_place(source_region(inner, share, kLanes))) {
      return body(box);
    }
    body(inner);
    for (int axis = 0; axis < kRank; ++axis) {
      const Span whole = box.along(axis), kept = inner.along(axis);
      for (const Span side : {Span{whole.first, kept.first - whole.first},
                              Span{kept.end(), whole.end() - kept.end()}}) {
        if (side.count) body(box.with(axis, side));
      }
      box = box.with(axis, kept);
    }
  }

  // One tap's weights for the share's first group: a row per channel, a column per column.
  Matrix weights(const Array& kernel, const Share&, Int tap) const;
  Matrix weights(const Share& share, Int tap) const { return weights(call_.kernel, share, tap); }

  // Where a share's weights lie, which take so many `floats`. Null unless they were packed before.
  float* packed(const Share&, Int floats) const;

  // Calls `body(share)`, which packs its weights, for each share that has all the channels.
  template <class Body>
  void make_packed(const Threads& threads, Body body) const {
    require(call_.packed->type == Type::kFloat32, "packed weights are float32");
    clear(call_.packed->as<float>(), call_.packed->size());  // Equal programs get equal constants.
    const Int shares = count_shares(channels);
    parallel<NoState>(threads, call_.stacks * shares, [&](NoState, Int task) {
      body(share(task / shares, task % shares, channels));
    });
  }

  // Lists the weights of the share that usually follows this one, unless they are likely to be
  // cached.
  void look_past(Share, Lookahead&) const;

  // Those of a depthwise kernel: one row, with a column per group.
  Matrix scales(const Array& kernel, const Share&, Int tap) const;

  // Null without a bias. It may be read for a vector past the last column.
  const float* bias(const Share&) const;

  // Calls `body(live, out, finish)`, which fills the part of a box that lies within the items. Then
  // it applies the rest of the epilogue, and stores the results. The epilogue sees zeros past them.
  template <class Body>
  void fill(const Box& box, const Share& share, Body body) const {
    const Region region = target_region(box, share, kLanes);
    const bool has_filler = call_.sizes && !target.is_within_items(region.box);
    const Grid& grid = has_filler ? storage_ : target;
    const Epilogue& epilogue = has_filler ? *late_epilogue_ : epilogue_;
    const View out = grid.reserve(region, workspace().target);
    const Finish finish = epilogue.start(region);
    if (const Box live = live_part(box); product(live.counts)) body(live, out, finish);
    if (has_filler) target.clear_filler(region, out);
    epilogue.apply(region, out, finish);
    grid.write(region, out);
  }

  // Calls `body(state, share, box)` for each box of the target. A share has all the channels.
  // Tasks with one share come together if `by_share`, and otherwise those with one box.
  template <class State, class Body>
  void make_target(const Threads& threads, bool by_share, Body body) const {
    const Int shares = count_shares(channels), boxes = count_boxes();
    parallel<State>(
        worth_waking(threads), call_.stacks * shares * boxes, [&](State& state, Int task) {
          const Int stack = task / (shares * boxes), rest = task % (shares * boxes);
          const Share own = share(stack, by_share ? rest / boxes : rest % shares, channels);
          body(state, own, box(stack, by_share ? rest % boxes : rest / shares));
        });
    target.fold_rim(threads);
  }

  // Calls `body(share)` for each block of the channels.
  template <class Body>
  void for_channels(Share share, Body body) const {
    for (Int first = 0; first < channels; first += blocking.channels) {
      share.channels = {first, std::min(blocking.channels, channels - first)};
      body(share);
    }
  }

  // Calls `body(share, boxes, kernel)`, which stores the share's sum over `boxes` in `kernel`.
  template <class Body>
  void make_kernel(const Threads& threads, Body body) const {
    const Int shares = count_shares(blocking.channels), boxes = count_boxes();
    const Int parts = std::min(blocking.parts, boxes), size = call_.kernel.size();
    float* partial = parts > 1 ? partial_sums().get(parts * size) : nullptr;
    parallel<std::vector<Box>>(
        worth_waking(threads), call_.stacks * parts * shares, [&](std::vector<Box>& own, Int task) {
          const Int stack = task / (parts * shares), part = task / shares % parts;
          own.clear();
          for (Int i = part * boxes / parts; i < (part + 1) * boxes / parts; ++i) {
            if (const Box live = live_part(box(stack, i)); product(live.counts))
              own.push_back(live);
          }
          Array kernel = call_.kernel;
          if (partial) kernel.data = partial + part * size, kernel.type = Type::kFloat32;
          body(share(stack, task % shares, blocking.channels), own, kernel);
        });
    if (partial) add_parts(threads, partial, parts);
  }

 private:
  Threads worth_waking(const Threads&) const;
  Box inner_part(Box) const;
  Int count_shares(Int most_channels) const;
  Share share(Int stack, Int index, Int most_channels) const;
  Int count_boxes() const;
  Box box(Int stack, Int index) const;
  static Scratch& partial_sums();
  void add_parts(const Threads&, const float* partial, Int parts) const;

  const Convolution& call_;
  const Grid storage_;  // The target, with its filler.
  Epilogue epilogue_;
  std::optional<Epilogue> late_epilogue_;  // For items. None of its steps is done early.
  Ints units_, blocks_, wanted_, origins_, lowest_shifts_;
  std::vector<float> bias_;
};

}  // namespace jaxpad
