// Convolution with one channel in each group, with vectors along the groups.
//
// With 3 taps, a pixel is  a * w0 + b * w1 + c * w2  for its neighbours a, b and c, lane by lane.
// A few pixels are summed side by side, so that each weight is loaded once for all of them.
#include <optional>

#include "job.h"

namespace jaxpad {
namespace {

constexpr int kSums = 8;           // Enough to hide the time that an addition takes.
constexpr int kTapsAtOnce = 12;    // The gradient's sums that stay in registers.
constexpr Int kPixelsAtOnce = 32;  // Their lines stay in the first cache.

// Tap t of a pixel lies `taps[t]` floats on, and has the weights from weights[t * width] on.
struct Filter {
  List<Int> taps;
  const float* weights;
  const float* bias;
  Int width;
};

template <int kPixels>
void filter_pixels(const Filter& filter, const float* in, const Int* rows, float* out,
                   const Int* result_rows) {
  const float* pixels[kPixels];
  JAXPAD_UNROLL
  for (int i = 0; i < kPixels; ++i) pixels[i] = in + rows[i];
  const Int width = filter.width;
  for (Int c = 0; c < width; c += kLanes) {
    Vec sums[kPixels];
    const Vec start = filter.bias ? load(filter.bias + c) : Vec{};
    JAXPAD_UNROLL
    for (Vec& sum : sums) sum = start;
    const float* weights = filter.weights + c;
    for (const Int tap : filter.taps) {
      const Vec weight = load(weights);
      const Int offset = tap + c;
      JAXPAD_UNROLL
      for (int i = 0; i < kPixels; ++i) sums[i] += load(pixels[i] + offset) * weight;
      weights += width;
    }
    JAXPAD_UNROLL
    for (int i = 0; i < kPixels; ++i) store(out + result_rows[i] + c, sums[i]);
  }
}

// Adds, for each tap, its products with the target's pixels onto sums[tap * width].
template <int kTaps>
void add_products(float* sums, Int width, const float* in, const Int* taps, List<Int> rows,
                  const float* out, const Int* result_rows) {
  const float* shifted[kTaps];
  JAXPAD_UNROLL
  for (int t = 0; t < kTaps; ++t) shifted[t] = in + taps[t];
  for (Int c = 0; c < width; c += kLanes) {
    Vec totals[kTaps] = {};
    for (Int i = 0; i < rows.size; ++i) {
      const Vec pixel = load(out + result_rows[i] + c);
      const Int offset = rows[i] + c;
      JAXPAD_UNROLL
      for (int t = 0; t < kTaps; ++t) totals[t] += load(shifted[t] + offset) * pixel;
    }
    JAXPAD_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      float* sum = sums + t * width + c;
      store(sum, load(sum) + totals[t]);
    }
  }
}

List<Int> tap_offsets(std::vector<Int>& offsets, const Phase& phase, const View& in) {
  offsets.clear();
  for (const Term& tap : phase.taps) offsets.push_back(in.offset(tap.shift));
  return list_of(offsets);
}

Job depthwise_job(const Convolution& call) {
  Job job(call);
  require(job.channels == 1 && job.columns == 1, "a depthwise group has one channel");
  return job;
}

struct State {
  std::optional<Share> packed;
  std::vector<Int> taps;
};

void filter_box(const Job& job, const Array& kernel, const Share& share, const Box& box,
                const View& out, State& state) {
  Workspace& own = workspace();
  const Int width = round_up(share.groups.count, kLanes);
  float* weights = own.weights.get(job.taps * width);
  const bool is_packed = std::exchange(state.packed, share) == share;
  const View in = job.source.read(job.source_region(box, share, kLanes), own.source);
  const List<Int> rows = in.list(own.rows, box.items.count, box.counts, job.steps);
  const List<Int> results = out.list(own.result_rows, box.items.count, box.counts, job.strides);
  for (const Phase& phase : job.phases) {
    const Filter filter{tap_offsets(state.taps, phase, in), weights, job.bias(share), width};
    for (const Term& tap : phase.taps) {
      if (!is_packed) {
        clear(weights, width);
        copy_matrix({weights, width, 1}, job.scales(kernel, share, tap.index), 1,
                    share.groups.count);
      }
      weights += width;
    }
    for (Int i = 0; i < rows.size; i += kSums) {
      with_constant<kSums>(rows.size - i, [&](auto pixels) {
        filter_pixels<pixels>(filter, in.data, &rows[i], out.data + out.offset(phase.offset),
                              &results[i]);
      });
    }
  }
}

void add_box(const Job& job, const Share& share, const Box& box, float* sums,
             std::vector<Int>& offsets) {
  Workspace& own = workspace();
  const Int width = round_up(share.groups.count, kLanes);
  const Int at_once = ceil_div(job.taps, ceil_div(job.taps, kTapsAtOnce));
  const View in = job.source.read(job.source_region(box, share, kLanes), own.source);
  const View out = job.target.read(job.target_region(box, share, kLanes), own.target);
  const List<Int> taps = tap_offsets(offsets, job.phases[0], in);
  const List<Int> rows = in.list(own.rows, box.items.count, box.counts, job.steps);
  const List<Int> results = out.list(own.result_rows, box.items.count, box.counts, job.strides);
  for (Int i = 0; i < rows.size; i += kPixelsAtOnce) {
    const List<Int> some{&rows[i], std::min(kPixelsAtOnce, rows.size - i)};
    for (Int t = 0; t < taps.size; t += at_once) {
      with_constant<kTapsAtOnce>(std::min(at_once, taps.size - t), [&](auto count) {
        add_products<count>(sums + t * width, width, in.data, &taps[t], some, out.data,
                            &results[i]);
      });
    }
  }
}

}  // namespace

void depthwise(const Threads& threads, const Convolution& call) {
  const Job job = depthwise_job(call);
  job.make_target<State>(threads, false, [&](State& state, const Share& share, const Box& box) {
    const Region region = job.target_region(box, share, kLanes);
    const View out = job.target.reserve(region, workspace().target);
    if (const Box live = job.live_part(box); product(live.counts)) {
      job.for_parts(live, share, [&](const Box& part) {
        View own = out;
        own.data += out.offset(job.target_region(part, share).box.first - region.box.first);
        filter_box(job, call.kernel, share, part, own, state);
      });
    }
    job.finish(region, out);
  });
}

void depthwise_gradient(const Threads& threads, const Convolution& call) {
  const Job job = depthwise_job(call);
  require(!call.upsamples, "a gradient walks down");
  job.make_kernel(threads, [&](const Share& share, const std::vector<Box>& boxes,
                               const Array& kernel) {
    const Int width = round_up(share.groups.count, kLanes);
    float* sums = workspace().sums.get(job.taps * width);
    clear(sums, job.taps * width);
    std::vector<Int> offsets;
    for (const Box& box : boxes) {
      job.for_parts(box, share, [&](const Box& part) { add_box(job, share, part, sums, offsets); });
    }
    for (const Term& tap : job.phases[0].taps) {
      copy_matrix(job.scales(kernel, share, tap.index), {sums, width, 1}, 1, share.groups.count);
      sums += width;
    }
  });
}

}  // namespace jaxpad
