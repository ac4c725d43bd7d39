// Convolution with one channel in each group, with vectors along the groups.
//
// With 3 taps, a pixel is  a * w0 + b * w1 + c * w2  for its neighbours a, b and c, lane by lane.
// A few pixels are summed side by side, so that each weight is loaded once for all of them.
#include <optional>

#include "job.h"

namespace jaxpad {
namespace {

constexpr int kSums = 8;                   // Enough to hide the time that an addition takes.
constexpr int kVectors = kIsNeon ? 2 : 1;  // ARM has up to four multipliers to keep busy.
constexpr int kTapsAtOnce = 12;            // The gradient's sums that stay in registers.
constexpr Int kPixelsAtOnce = 32;          // Their lines stay in the first cache.

// Tap t of a pixel lies `taps[t]` floats on, and has the weights from weights[t * width] on.
struct Filter {
  List<Int> taps;
  const float* weights;
  const float* bias;
  Int width;
  Finish finish;
};

template <int kPixels>
void filter_pixels(const Filter& filter, const float* in, const Int* rows, float* out,
                   const Int* result_rows) {
  const float* pixels[kPixels];
  JAXPAD_UNROLL
  for (int i = 0; i < kPixels; ++i) pixels[i] = in + rows[i];
  const Int width = filter.width;
  for (Int c = 0; c < width; c += kLanes) {
    Vec sums[kPixels][1];
    const Vec start = filter.bias ? load(filter.bias + c) : Vec{};
    JAXPAD_UNROLL
    for (auto& sum : sums) sum[0] = start;
    const float* weights = filter.weights + c;
    for (const Int tap : filter.taps) {
      const Vec weight = load(weights);
      const Int offset = tap + c;
      JAXPAD_UNROLL
      for (int i = 0; i < kPixels; ++i) sums[i][0] += load(pixels[i] + offset) * weight;
      weights += width;
    }
    filter.finish.shifted(c, c).apply(sums, [&](int i) { return result_rows[i]; });
    JAXPAD_UNROLL
    for (int i = 0; i < kPixels; ++i) store(out + result_rows[i] + c, sums[i][0]);
  }
}

// Likewise for neighbouring pixels, `kStep` inputs apart, where each row of the window is `kTaps`
// neighbouring inputs. Each input is then loaded once for all the taps that read it.
template <int kPixels, int kTaps, int kStep>
void filter_neighbours(const Filter& filter, const float* in, Int pitch, float* out, Int offset,
                       Int out_pitch) {
  const Int width = filter.width;
  for (Int next = 0; next < width; next += kVectors * kLanes) {
    const Int c = std::min(next, width - kVectors * kLanes);  // The last may be made twice.
    Vec sums[kPixels][kVectors];
    each_of<kVectors>([&](int v) JAXPAD_ALWAYS {
      const Vec start = filter.bias ? load(filter.bias + c + v * kLanes) : Vec{};
      each_of<kPixels>([&](int i) JAXPAD_ALWAYS { sums[i][v] = start; });
    });
    for (Int first = 0; first < filter.taps.size; first += kTaps) {
      each_of<kVectors>([&](int v) JAXPAD_ALWAYS {
        const float* line = filter.weights + first * width + c + v * kLanes;
        Vec weights[kTaps];
        JAXPAD_UNROLL
        for (int t = 0; t < kTaps; ++t, advance(line, width)) weights[t] = load(line);
        const float* pixel = in + filter.taps[first] + c + v * kLanes;
        JAXPAD_UNROLL
        for (int at = 0; at < (kPixels - 1) * kStep + kTaps; ++at, advance(pixel, pitch)) {
          const Vec input = in_register(load(pixel));
          each_of<kPixels>([&](int i) JAXPAD_ALWAYS {
            if (const int t = at - i * kStep; 0 <= t && t < kTaps) sums[i][v] += input * weights[t];
          });
        }
      });
    }
    filter.finish.shifted(offset + c, c).apply(sums, [&](int i) { return i * out_pitch; });
    float* result = out + offset + c;
    JAXPAD_UNROLL
    for (int i = 0; i < kPixels; ++i, advance(result, out_pitch))
      each_of<kVectors>([&](int v) JAXPAD_ALWAYS { store(result + v * kLanes, sums[i][v]); });
  }
}

// Returns false, and does nothing, unless the window is one that `filter_neighbours` serves.
bool filter_lines(const Filter& filter, const Convolution& call, const Box& box, Ints steps,
                  const View& in, const View& out) {
  const Window& w = call.windows[2];
  const Int length = box.counts[2];
  if (call.upsamples && w.stride * call.windows[1].stride * call.windows[0].stride > 1)
    return false;
  if (w.dilation > 1 || steps[2] > 2 || length < 3 || (w.size != 3 && w.size != 5 && w.size != 7))
    return false;
  if (filter.width < kVectors * kLanes) return false;
  Workspace& own = workspace();
  const Ints lines = {box.counts[0], box.counts[1], 1};
  const List<Int> rows = in.list(own.rows, box.items.count, lines, steps);
  const List<Int> results = out.list(own.result_rows, box.items.count, lines, {1, 1, 1});
  const Int pixels = ceil_div(length, ceil_div(length, kSums));
  with_constant<3>(w.size / 2, [&](auto half) {
    with_constant<2>(steps[2], [&](auto step) {
      with_constant<kSums - 2>(pixels - 2, [&](auto more) {
        for (Int line = 0; line < rows.size; ++line) {
          for (Int i = 0; i < length; i += pixels) {
            const Int first = std::min(i, length - pixels);  // The last ones may be made twice.
            filter_neighbours<more + 2, 2 * half + 1, step>(
                filter, in.data + rows[line] + first * step * in.pitch[2], in.pitch[2], out.data,
                results[line] + first * out.pitch[2], out.pitch[2]);
          }
        }
      });
    });
  });
  return true;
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

void check_groups(const Job& job) {
  require(job.channels == 1 && job.columns == 1, "a depthwise group has one channel");
}

struct State {
  std::optional<Share> packed;
  std::vector<Int> taps;
};

void filter_box(const Job& job, const Convolution& call, const Share& share, const Box& box,
                const View& out, const Finish& finish, State& state) {
  Workspace& own = workspace();
  const Int width = round_up(share.groups.count, kLanes);
  float* weights = own.weights.get(job.taps * width);
  const bool is_packed = std::exchange(state.packed, share) == share;
  const View in = job.source.read(job.source_region(box, share, kLanes), own.source);
  for (const Phase& phase : job.phases) {
    const Filter filter{tap_offsets(state.taps, phase, in), weights, job.bias(share), width,
                        finish.shifted(out.offset(phase.offset), 0)};
    for (const Term& tap : phase.taps) {
      if (!is_packed) {
        clear(weights, width);
        copy_matrix({weights, width, 1}, job.scales(call.kernel, share, tap.index), 1,
                    share.groups.count);
      }
      weights += width;
    }
    if (filter_lines(filter, call, box, job.steps, in, out)) continue;
    const List<Int> rows = in.list(own.rows, box.items.count, box.counts, job.steps);
    const List<Int> results = out.list(own.result_rows, box.items.count, box.counts, job.strides);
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
  const Job job(call, true);
  check_groups(job);
  job.make_target<State>(threads, false, [&](State& state, const Share& share, const Box& box) {
    job.fill(box, share, [&](const Box& live, const View& out, const Finish& finish) {
      const Ints corner = job.target_region(box, share).box.first;
      job.for_parts(live, share, [&](const Box& part) {
        const Int offset = out.offset(job.target_region(part, share).box.first - corner);
        View own = out;
        own.data += offset;
        filter_box(job, call, share, part, own, finish.shifted(offset, 0), state);
      });
    });
  });
}

void depthwise_gradient(const Threads& threads, const Convolution& call) {
  const Job job(call);
  check_groups(job);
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
