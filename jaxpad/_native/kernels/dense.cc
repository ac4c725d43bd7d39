// Convolution as a matrix product, with vectors along the columns.
//
// With 3 taps and 2 channels, an output pixel is a row of 6 terms, read where they lie:
//     (a0 a1 b0 b1 c0 c1) for the neighbours a, b and c,   times 6 lines of weights.
// The next pixel's row starts at b0, so no patches are made. In the gradient, a row is one tap
// and one channel, its terms run over the pixels, and the lines are the target's pixels.
#include "dense.h"

namespace jaxpad {
namespace {

// Weights usually come from memory, so they are read in the order in which they lie there.
void pack_tap(float* to, Int panel_lines, Int line, const Matrix& weights, const Share& share) {
  const Int channels = share.channels.count, columns = share.columns.count;
  const Int at_once = weights.column_pitch == 1 ? 16 : channels;
  for (Int first = 0, end; first < channels; first = end) {
    end = std::min(first + at_once, channels);
    for_panels(columns, [&](Int column, Int width) {
      float* lines = to + column * panel_lines + (line + first) * width;
      const Int count = std::min(width, columns - column);
      if (count < width) clear(lines, (end - first) * width);
      fetch_rows(lines, width,
                 weights.shifted(first * weights.row_pitch + column * weights.column_pitch),
                 end - first, count);
    });
  }
}

// Lays the weights out by panel, then by tap in the order of the phases, and then by channel.
void pack(float* to, const Job& job, const Share& share, bool paired) {
  const Int channels = share.channels.count, panel_lines = job.taps * channels;
  Int line = 0;
  for (const Phase& phase : job.phases) {
    for (const Term& tap : phase.taps) {
      pack_tap(to, panel_lines, line, job.weights(share, tap.index), share);
      for_panels(share.columns.count, [&](Int column, Int width) {
        if (!paired) return;
        pair_up(to + column * panel_lines + line * width, channels / 2 * width,
                channels / 2 * width);
      });
      line += channels;
    }
  }
}

// Where the `chosen` blocks, or all of a box, lie in a view that has `steps` pixels to a block.
List<Int> list_blocks(std::vector<Int>& offsets, const View& view, const Box& box, Ints steps,
                      const std::vector<BlockInBox>* chosen) {
  if (!chosen) return view.list(offsets, box.items.count, box.counts, steps);
  offsets.clear();
  for (const auto& [item, at] : *chosen) {
    offsets.push_back(item * view.item_pitch +
                      view.offset({at[0] * steps[0], at[1] * steps[1], at[2] * steps[2]}));
  }
  return list_of(offsets);
}

void append_in_pieces(std::vector<Segment>& segments, Segment whole, Int right_step) {
  for (Int k = 0; k < whole.length; k += Lookahead::kLongestSegment) {
    const Int length = std::min(Lookahead::kLongestSegment, whole.length - k);
    segments.push_back({whole.left + k, whole.right + k * right_step, length});
  }
}

Int count_packed(const Job& job, const Share& share) {
  return job.taps * share.channels.count * round_up(share.columns.count, kLanes);
}

bool is_paired(const Job& job, const Share& share) {
  return job.blocking.pairs && share.channels.count % 2 == 0;
}

// `held` is the share whose weights this thread has packed last.
const float* packed_here(const Job& job, const Share& share, std::optional<Share>& held) {
  Workspace& own = workspace();
  float* weights = own.weights.get(count_packed(job, share));
  if (!(held == share)) {
    pack(weights, job, share, is_paired(job, share));
    job.look_past(share, own.ahead);
  }
  held = share;
  return weights;
}

void add_channels(const Job& job, const Share& share, const Box& box,
                  const std::vector<BlockInBox>* chosen, const View& out, const float* weights,
                  bool are_far, const Finish& finish = {}) {
  Workspace& own = workspace();
  const Int channels = share.channels.count;
  const bool paired = is_paired(job, share);
  const Region region = job.source_region(box, share);
  const View in = job.source.read(region, own.source);
  if (paired) pair_up(in.data, channels / 2, box.items.count * in.item_pitch - channels / 2);
  Product p{};
  p.left = in.data;
  p.rows = list_blocks(own.rows, in, box, job.steps, chosen);
  p.left_step = 1;
  p.result_rows = list_blocks(own.result_rows, out, box, job.strides, chosen);
  p.adds = share.channels.first > 0;
  p.paired = paired;
  p.on_matrix_unit = paired && job.blocking.matrix_unit;
  for_panels(share.columns.count, [&](Int column, Int width) {
    p.right = weights + column * job.taps * channels;
    p.right_step = p.width = width;
    p.bias = job.bias(share) ? job.bias(share) + column : nullptr;
    p.ahead = are_far || own.ahead.is_done() ? nullptr : &own.ahead;
    p.next_panel = are_far ? width * job.taps * channels : 0;
    Int line = 0;
    for (const Phase& phase : job.phases) {
      own.segments.clear();
      for (const Term& tap : phase.taps) {
        const Segment terms{in.offset(tap.shift), line * width, channels >> paired};
        p.ahead ? append_in_pieces(own.segments, terms, width)
                : append(own.segments, terms, 1, width);
        line += channels;
      }
      p.segments = list_of(own.segments);
      p.result = out.data + out.offset(phase.offset) + column;
      if (share.channels.end() == job.channels)
        p.finish = finish.shifted(p.result - out.data, column);
      multiply(p);
    }
  });
}

// Pairs the pixels of the box's two halves, and returns the first. It needs an axis of even length.
std::optional<Box> pair_halves(const Job& job, Box box, const View& in, const View& out) {
  const Int in_size = box.items.count * in.item_pitch, out_size = box.items.count * out.item_pitch;
  const auto pair = [&](Int& count, Int in_pitch, Int out_pitch) {
    if (count % 2) return false;
    count /= 2;
    pair_up(in.data, count * in_pitch, in_size - count * in_pitch);
    pair_up(out.data, count * out_pitch, out_size - count * out_pitch);
    return true;
  };
  if (pair(box.items.count, in.item_pitch, out.item_pitch)) return box;
  for (int axis = 0; axis < kRank; ++axis) {
    if (pair(box.counts[axis], job.steps[axis] * in.pitch[axis], out.pitch[axis])) return box;
  }
  return std::nullopt;
}

void add_pixels(const Job& job, const Share& share, Box box, const std::vector<WeightRow>* chosen,
                Product p) {
  Workspace& own = workspace();
  Region lines = job.target_region(box, share, kLanes);
  if (job.target.array().inner > 8 * kLanes) lines.width = odd_pitch(lines.width);
  const View in = job.source.read(job.source_region(box, share), own.source);
  const View out = job.target.read(lines, own.target);
  if (const auto half = job.blocking.pairs ? pair_halves(job, box, in, out) : std::nullopt) {
    box = *half;
    p.paired = true;
    p.on_matrix_unit = job.blocking.matrix_unit;
  }
  own.rows.clear();
  const std::vector<Term>& taps = job.phases[0].taps;
  if (chosen) {
    for (const WeightRow& row : *chosen)
      own.rows.push_back(in.offset(taps[row.tap].shift) + row.channel);
  } else {
    for (const Term& tap : taps) {
      for (Int c = 0; c < share.channels.count; ++c) own.rows.push_back(in.offset(tap.shift) + c);
    }
  }
  p.left = in.data;
  p.rows = list_of(own.rows);
  p.left_step = job.steps[2] * in.pitch[2];
  p.right = out.data;
  p.right_step = out.pitch[2];

  own.segments.clear();
  for_each_index({box.items.count, box.counts[0], box.counts[1]}, [&](Ints at) {
    const Int left =
        at[0] * in.item_pitch + in.offset({at[1] * job.steps[0], at[2] * job.steps[1], 0});
    const Int right = at[0] * out.item_pitch + out.offset({at[1], at[2], 0});
    append(own.segments, {left, right, box.counts[2]}, p.left_step, p.right_step);
  });
  p.segments = list_of(own.segments);
  multiply(p);
}

}  // namespace

void sum_blocks(const Job& job, const Share& share, const Box& box,
                const std::vector<BlockInBox>* chosen, const View& out,
                std::optional<Share>& packed) {
  job.for_channels(share, [&](const Share& some) {
    add_channels(job, some, box, chosen, out, packed_here(job, some, packed), false);
  });
}

void sum_rows(const Job& job, const Share& share, const std::vector<Box>& boxes,
              const std::vector<WeightRow>* chosen, const Array& kernel) {
  Workspace& own = workspace();
  const Int rows = chosen ? chosen->size() : job.taps * share.channels.count;
  Product p{};
  p.width = round_up(share.columns.count, kLanes);
  p.result = own.sums.get(rows * p.width);
  p.result_rows = evenly_spaced(own.result_rows, rows, p.width);
  p.adds = true;
  clear(p.result, rows * p.width);
  for (const Box& box : boxes) add_pixels(job, share, box, chosen, p);

  const auto store_rows = [&](Int tap, Span channels) {
    Share some = share;
    some.channels = {share.channels.first + channels.first, channels.count};
    copy_matrix(job.weights(kernel, some, job.phases[0].taps[tap].index), {p.result, p.width, 1},
                channels.count, share.columns.count);
    p.result += channels.count * p.width;
  };
  if (chosen) {
    for (const WeightRow& row : *chosen) store_rows(row.tap, {row.channel, 1});
  } else {
    for (Int tap = 0; tap < job.taps; ++tap) store_rows(tap, {0, share.channels.count});
  }
}

void dense(const Threads& threads, const Convolution& call) {
  const Job job(call, !call.blocking.matrix_unit);
  require(job.blocking.groups == 1, "a dense task has one group");
  // Otherwise a thread keeps to its pixels, which it is likely to hold from the layer before.
  const bool keeps_weights = call.packed
                                 ? call.kernel.size() > call.coarse.size() + call.fine.size()
                                 : job.blocking.channels >= job.channels;
  job.make_target<std::optional<Share>>(
      threads, keeps_weights, [&](auto& packed, const Share& share, const Box& box) {
        job.fill(box, share, [&](const Box& live, const View& out, const Finish& finish) {
          job.for_channels(share, [&](const Share& some) {
            const float* far = job.packed(some, count_packed(job, some));
            const float* weights = far ? far : packed_here(job, some, packed);
            add_channels(job, some, live, nullptr, out, weights, far, finish);
          });
        });
      });
}

void dense_pack(const Threads& threads, const Convolution& call) {
  const Job job(call);
  require(job.blocking.groups == 1, "a dense task has one group");
  job.make_packed(threads, [&](const Share& share) {
    job.for_channels(share, [&](const Share& some) {
      pack(job.packed(some, count_packed(job, some)), job, some, is_paired(job, some));
    });
  });
}

void dense_gradient(const Threads& threads, const Convolution& call) {
  const Job job(call);
  require(job.blocking.groups == 1 && !call.upsamples,
          "a dense task has one group, and walks down");
  job.make_kernel(threads,
                  [&](const Share& share, const std::vector<Box>& boxes, const Array& kernel) {
                    sum_rows(job, share, boxes, nullptr, kernel);
                  });
}

}  // namespace jaxpad
