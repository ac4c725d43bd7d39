// Convolution with few channels in a group, with vectors along the positions.
//
// Each channel of a box becomes a plane, flattened with its margins, and split by the remainder
// of the step. A tap is then a plane and an offset, the same for every output. For 3 taps, a step
// of 2 and the line a b c d e, the planes are (a c e) and (b d), and the outputs are
//     (a c) * w0 + (b d) * w1 + (c e) * w2.
// Outputs in the margins are computed too, and dropped.
#include "job.h"

namespace jaxpad {
namespace {

constexpr int kColumnsAtOnce = 3, kTermsAtOnce = kRegisters == 32 ? 7 : 4;

// The planes of one grid: by remainder on each axis, and then by channel.
struct Planes {
  float* data;
  Int pitch;
  Ints periods;
  Int channels;

  Int offset(Ints remainder, Int channel) const {
    const Int index = (remainder[0] * periods[1] + remainder[1]) * periods[2] + remainder[2];
    return (index * channels + channel) * pitch;
  }
};

// How a box is flattened, in the planes of both grids.
struct Flat {
  Ints extent;
  Int length;  // Whole vectors, up to the last output.
  Int pitch;

  Flat(const Job& job, const Box& box) {
    for (int a = 0; a < kRank; ++a) extent[a] = box.counts[a] + (job.reach[a] - 1) / job.steps[a];
    const Ints last = {box.counts[0] - 1, box.counts[1] - 1, box.counts[2] - 1};
    length = round_up(index(box.items.count - 1, last) + 1, kLanes);
    pitch = odd_pitch(box.items.count * product(extent) + kLanes);
  }

  Int index(Int item, Ints at) const {
    return ((item * extent[0] + at[0]) * extent[1] + at[1]) * extent[2] + at[2];
  }

  Planes reserve(Scratch& scratch, Ints periods, Int channels) const {
    return {scratch.get(product(periods) * channels * pitch), pitch, periods, channels};
  }

  // Planes with no periods are a view as they are.
  View view(const Planes& planes) const {
    return {planes.data, product(extent), {extent[1] * extent[2], extent[2], 1}, true, pitch};
  }

  // Where a tap reads for the first output.
  Int tap(const Planes& source, Ints shift, Int channel) const {
    const Ints p = source.periods;
    return source.offset({shift[0] % p[0], shift[1] % p[1], shift[2] % p[2]}, channel) +
           index(0, {shift[0] / p[0], shift[1] / p[1], shift[2] / p[2]});
  }
};

// Copies a region's view to the planes from `channel` on, or back. `counts` is the part to copy.
void transfer(const Flat& flat, const Planes& planes, Int channel, const Region& region,
              Ints counts, const View& view, bool to_planes) {
  const Int period = planes.periods[2], channels = region.channels.count;
  const auto move = [&](const Matrix& in_planes, const Matrix& in_view, Int rows, Int columns) {
    to_planes ? copy_matrix(in_planes, in_view, rows, columns)
              : copy_matrix(in_view, in_planes, rows, columns);
  };
  // If the pixels are contiguous, a whole period of them is one row of a matrix.
  const Int whole_rows = view.pitch[2] == channels ? counts[2] / period : 0;
  const Int pitch = planes.pitch * planes.channels / channels;
  for_each_index({region.box.items.count, counts[0], counts[1]}, [&](Ints at) {
    const Int d = at[1] / planes.periods[0], h = at[2] / planes.periods[1];
    const Ints remainder = {at[1] - d * planes.periods[0], at[2] - h * planes.periods[1], 0};
    float* to = planes.data + planes.offset(remainder, channel) + flat.index(at[0], {d, h, 0});
    float* line = view.data + at[0] * view.item_pitch + view.offset({at[1], at[2], 0});
    if (whole_rows)
      move({to, 1, pitch}, {line, period * channels, 1}, whole_rows, period * channels);
    for (Int w = whole_rows * period, r = 0; r < period && w + r < counts[2]; ++r) {
      move({to + planes.offset({0, 0, r}, 0) + whole_rows, 1, planes.pitch},
           {line + (w + r) * view.pitch[2], period * view.pitch[2], 1},
           ceil_div(counts[2] - w - r, period), channels);
    }
  });
}

// Calls `body(channel, part)` for parts of a region whose channels are neighbours in memory.
template <class Body>
void for_bundles(const Job& job, Region region, Body body) {
  if (!job.channels_first) return body(0, region);
  const Span all = std::exchange(region.channels, {});
  for (Int c = 0; c < all.count; ++c) body(c, Region{region.box, {all.first + c, 1}, 1});
}

// With `clears`, the margins that no input fills are zero.
Planes read_planes(const Job& job, const Grid& grid, const Region& region, Ints periods,
                   const Flat& flat, Scratch& scratch, bool clears) {
  const Planes planes = flat.reserve(scratch, periods, region.channels.count);
  if (clears) clear(planes.data, product(periods) * planes.channels * planes.pitch);
  if (product(periods) == 1) {
    grid.read_into(region, flat.view(planes));
    return planes;
  }
  for_bundles(job, region, [&](Int channel, const Region& part) {
    const View view = grid.read(part, workspace().source);
    transfer(flat, planes, channel, part, part.box.counts, view, true);
  });
  return planes;
}

// The weights as floats: by stack and group, then by tap in the order of the phases, and by
// channel.
std::vector<float> pack(const Job& job, Int stacks) {
  const Int matrix = job.channels * job.columns;
  std::vector<float> weights(stacks * job.groups * job.taps * matrix);
  float* to = weights.data();
  for_each_index({1, stacks, job.groups}, [&](Ints at) {
    const Share group{at[1], {at[2], 1}, {0, job.channels}, {0, job.columns}};
    for (const Phase& phase : job.phases) {
      for (const Term& tap : phase.taps) {
        copy_matrix({to, job.columns, 1}, job.weights(group, tap.index), job.channels, job.columns);
        to += matrix;
      }
    }
  });
  return weights;
}

// A segment runs over the channels of a tap or, if there are more of those, over neighbouring taps.
void list_terms(const Job& job, const Phase& phase, const Flat& flat, const Planes& in,
                Int first_weight, Product& p) {
  std::vector<Segment>& segments = workspace().segments;
  const Int matrix = job.channels * job.columns;
  segments.clear();
  for (const Term& tap : phase.taps) {
    append(segments, {first_weight, flat.tap(in, tap.shift, 0), 1}, matrix, 1);
    first_weight += matrix;
  }
  const Int runs = segments.size(), taps = phase.taps.size();
  const bool by_taps = runs * job.channels < taps;
  p.left_step = by_taps ? matrix : job.columns;
  p.right_step = by_taps ? 1 : in.pitch;
  for (Int i = 0; i < runs; ++i) {
    const Segment run = segments[i];
    for (Int c = 0; by_taps && c < job.channels; ++c) {
      segments.push_back({run.left + c * job.columns, run.right + c * in.pitch, run.length});
    }
    for (Int t = 0; !by_taps && t < run.length; ++t) {
      segments.push_back({run.left + t * matrix, run.right + t, job.channels});
    }
  }
  p.segments = {segments.data() + runs, Int(segments.size()) - runs};
}

// A product with one row. Its tile lies along the plane, as no second row could share the loads.
void filter_plane(const Product& p, float bias) {
  constexpr int kVectors = 8;
  for (Int i = 0; i < p.width; i += kVectors * kLanes) {
    with_constant<kVectors>((p.width - i) / kLanes, [&](auto count) JAXPAD_ALWAYS {
      Vec sums[count];
      JAXPAD_UNROLL
      for (Vec& sum : sums) sum = splat(bias);
      for (const Segment& segment : p.segments) {
        for (Int k = 0; k < segment.length; ++k) {
          const Vec weight = splat(p.left[segment.left + k * p.left_step]);
          const float* line = p.right + segment.right + k * p.right_step + i;
          JAXPAD_UNROLL
          for (int v = 0; v < count.value; ++v) sums[v] += weight * load(line + v * kLanes);
        }
      }
      float* result = p.result + i;
      JAXPAD_UNROLL
      for (int v = 0; v < count.value; ++v) store(result + v * kLanes, sums[v]);
    });
  }
}

// `weights` are those of the share's first group.
Planes convolve(const Job& job, const Share& share, const Box& box, const Flat& flat,
                const float* weights) {
  Workspace& own = workspace();
  const Int columns = share.columns.count, matrix = job.channels * job.columns;
  const Planes in =
      read_planes(job, job.source, job.source_region(box, share), job.steps, flat, own.left, false);
  const Planes out = flat.reserve(own.sums, job.strides, share.groups.count * columns);
  const float* bias = job.bias(share);
  Product p{};
  p.rows = evenly_spaced(own.rows, columns, 1);
  p.width = flat.length;
  p.result_rows = evenly_spaced(own.result_rows, columns, out.pitch);
  p.adds = bias != nullptr;
  Int weight = share.columns.first;
  for (const Phase& phase : job.phases) {
    list_terms(job, phase, flat, in, weight, p);
    weight += phase.taps.size() * matrix;
    for (Int group = 0; group < share.groups.count; ++group) {
      p.left = weights + group * job.taps * matrix;
      p.right = in.data + group * job.channels * in.pitch;
      p.result = out.data + out.offset(phase.offset, group * columns);
      if (columns == 1) {
        filter_plane(p, bias ? bias[group] : 0);
        continue;
      }
      for (Int column = 0; bias && column < columns; ++column) {
        const Vec value = splat(bias[group * columns + column]);
        for (Int i = 0; i < flat.length; i += kLanes)
          store(p.result + column * out.pitch + i, value);
      }
      multiply(p);
    }
  }
  return out;
}

// Adds the products of each term's plane with each column's onto a vector of sums.
template <int kTerms, int kColumns>
void add_products(Vec* sums, Int sums_pitch, const float* in, const Int* terms, const float* out,
                  Int pitch, Int length) {
  Vec totals[kTerms][kColumns] = {};
  for (Int i = 0; i < length; i += kLanes) {
    Vec columns[kColumns];
    JAXPAD_UNROLL
    for (int c = 0; c < kColumns; ++c) columns[c] = load(out + c * pitch + i);
    JAXPAD_UNROLL
    for (int t = 0; t < kTerms; ++t) {
      const Vec term = in_register(load(in + terms[t] + i));
      JAXPAD_UNROLL
      for (int c = 0; c < kColumns; ++c) totals[t][c] += term * columns[c];
    }
  }
  JAXPAD_UNROLL
  for (int t = 0; t < kTerms; ++t) {
    JAXPAD_UNROLL
    for (int c = 0; c < kColumns; ++c) sums[t * sums_pitch + c] += totals[t][c];
  }
}

// `sums` run by group, channel, tap and column.
void add_box(const Job& job, const Share& share, const Box& box, Vec* sums) {
  Workspace& own = workspace();
  const Flat flat(job, box);
  const Int channels = share.channels.count, columns = share.columns.count,
            terms = channels * job.taps;
  const Planes in =
      read_planes(job, job.source, job.source_region(box, share), job.steps, flat, own.left, true);
  const Planes out = read_planes(job, job.target, job.target_region(box, share), job.strides, flat,
                                 own.right, true);
  own.rows.resize(terms);
  for (Int t = 0; t < job.taps; ++t) {
    const Int offset = flat.tap(in, job.phases[0].taps[t].shift, 0);
    for (Int c = 0; c < channels; ++c) own.rows[c * job.taps + t] = offset + c * in.pitch;
  }
  const Int terms_at_once = ceil_div(terms, ceil_div(terms, kTermsAtOnce));
  for_each_index(
      {share.groups.count, ceil_div(columns, kColumnsAtOnce), ceil_div(terms, terms_at_once)},
      [&](Ints at) {
        const Int group = at[0], column = at[1] * kColumnsAtOnce, term = at[2] * terms_at_once;
        with_constant<kTermsAtOnce>(std::min(terms_at_once, terms - term), [&](auto some_terms) {
          with_constant<kColumnsAtOnce>(columns - column, [&](auto some_columns) {
            add_products<some_terms, some_columns>(
                sums + (group * terms + term) * columns + column, columns,
                in.data + group * channels * in.pitch, &own.rows[term],
                out.data + (group * columns + column) * out.pitch, out.pitch, flat.length);
          });
        });
      });
}

}  // namespace

void planes(const Threads& threads, const Convolution& call) {
  const Job job(call);
  require(!call.epilogue, "the planes take no epilogue");
  require(job.blocking.channels >= job.channels, "planes take all of a group's channels");
  const std::vector<float> weights = pack(job, call.stacks);
  job.make_target<NoState>(threads, false, [&](NoState, const Share& share, const Box& box) {
    const Box live = job.live_part(box);
    const bool is_live = product(live.counts);
    const Flat flat(job, is_live ? live : box);
    const Int first =
        (share.stack * job.groups + share.groups.first) * job.taps * job.channels * job.columns;
    const Planes out = is_live ? convolve(job, share, live, flat, &weights[first]) : Planes{};
    if (product(job.strides) == 1) {
      return job.target.write(job.target_region(box, share), flat.view(out));
    }
    const Ints counts = job.target_region(live, share).box.counts;
    for_bundles(job, job.target_region(box, share), [&](Int channel, const Region& part) {
      const View view = job.target.reserve(part, workspace().target);
      if (is_live) transfer(flat, out, channel, part, counts, view, false);
      job.target.write(part, view);
    });
  });
}

void planes_gradient(const Threads& threads, const Convolution& call) {
  const Job job(call);
  require(!call.upsamples, "a gradient walks down");
  job.make_kernel(
      threads, [&](const Share& share, const std::vector<Box>& boxes, const Array& kernel) {
        const Int channels = share.channels.count, columns = share.columns.count;
        const Int each = channels * job.taps * columns;
        Vec* sums = workspace().sums.get<Vec>(share.groups.count * each);
        std::fill_n(sums, share.groups.count * each, Vec{});
        for (const Box& box : boxes) add_box(job, share, box, sums);
        float* totals = workspace().spare.get(each);
        for (Share one = share; one.groups.first < share.groups.end(); ++one.groups.first) {
          for (Int i = 0; i < each; ++i) totals[i] = sum_lanes(*sums++);
          for (Int t = 0; t < job.taps; ++t) {
            copy_matrix(job.weights(kernel, one, job.phases[0].taps[t].index),
                        {totals + t * columns, job.taps * columns, 1}, channels, columns);
          }
        }
      });
}

}  // namespace jaxpad
