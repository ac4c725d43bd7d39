// Sampling a grid at any positions, and both of its gradients.
//
// The neighbours are found for a vector of positions at a time. With many channels last, each
// position then takes vectors along the channels. Otherwise each channel takes the whole vector.
#include "columns.h"
#include "neighbours.h"
#include "parallel.h"

namespace jaxpad {
namespace {

constexpr Int kFewChannels = 4, kLongestAxis = 1 << 22;

// A vector of the positions of one item.
struct Batch {
  float *grid, *samples;
  Int lanes, channels;
  Int pixels, positions;  // In the whole item.
  bool channels_first;

  bool has_many_channels_last() const { return !channels_first && channels > kFewChannels; }

  // Calls `body(count, grid, samples)` for each run of channels that lie side by side.
  template <class Body>
  JAXPAD_INLINE void for_planes(Body body) const {
    if (channels_first || channels == 1) {
      for (Int c = 0; c < channels; ++c)
        body(std::integral_constant<int, 1>(), grid + c * pixels, samples + c * positions);
    } else if (channels == 2) {
      body(std::integral_constant<int, 2>(), grid, samples);
    } else if (channels == 3) {
      body(std::integral_constant<int, 3>(), grid, samples);
    } else {
      body(std::integral_constant<int, kFewChannels>(), grid, samples);
    }
  }
};

void check(const Sampling& call) {
  const Array &grid = call.grid, &positions = call.positions, &samples = call.samples;
  for (const Array& array : {grid, positions, samples})
    require(array.type == Type::kFloat32 && array.outer == grid.outer, "the arrays do not fit");
  require(positions.inner <= kRank && samples.inner == grid.inner &&
              samples.positions() == positions.positions(),
          "the samples do not fit");
  require_small(kRank * grid.positions() * grid.inner + 1);
  for (int axis = 0; axis < kRank; ++axis) {
    require(grid.spatial[axis] <= (axis < kRank - positions.inner ? 1 : kLongestAxis),
            "an axis is too long");
  }
}

template <class Taps, class Body>
__attribute__((noinline)) void visit(const Sampling& call, Int item, Int begin, Int end,
                                     Body body) {
  const Int count = call.positions.positions(), channels = call.grid.inner;
  const Int pixels = call.grid.positions(), pitch = call.channels_first ? 1 : channels;
  float* grid = call.grid.as<float>() + item * pixels * channels;
  float* samples = call.samples.as<float>() + item * count * channels;
  Taps taps(call);
  for (Int first = begin; first < end; first += kLanes) {
    const Int lanes = std::min(kLanes, end - first), place = (item * count + first) * Taps::kAxes;
    taps.find(call.positions.as<float>() + place, first, lanes);
    const Batch batch{grid,  samples + first * pitch, lanes, channels, pixels,
                      count, call.channels_first};
    body(taps, batch, place);
  }
}

// Calls `body(neighbours, batch, place)` for the vectors of an item's positions within a range.
template <class Body>
void for_batches(const Sampling& call, Int item, Int begin, Int end, Body body) {
  with_constant<kRank>(call.positions.inner, [&](auto axes) {
    constexpr int kAxes = decltype(axes)::value;
    switch (call.method) {
      case Method::kNearest:
        return visit<Neighbours<kAxes, 1>>(call, item, begin, end, body);
      case Method::kLinear:
        return visit<Neighbours<kAxes, 2>>(call, item, begin, end, body);
      case Method::kCubic:
        return visit<Neighbours<kAxes, 4>>(call, item, begin, end, body);
    }
  });
}

// Likewise for all the positions, shared among the threads.
template <class Body>
void for_all_batches(const Threads& threads, const Sampling& call, Body body) {
  check(call);
  const Int count = call.positions.positions(), vectors = ceil_div(count, kLanes);
  const auto run = [&](NoState, Int begin, Int end) {
    for (Int item = begin / vectors; item * vectors < end; ++item) {
      const Int first = std::max<Int>(begin - item * vectors, 0) * kLanes;
      for_batches(call, item, first, std::min((end - item * vectors) * kLanes, count), body);
    }
  };
  parallel_ranges<NoState>(threads, call.grid.outer * vectors, 4 * call.samples.size(), run);
}

template <class Taps>
void sample_along_channels(const Taps& taps, const Batch batch) {
  for (Int lane = 0; lane < batch.lanes; ++lane) {
    for_vector_groups(batch.channels, [&](auto vectors, Int first, Int n) JAXPAD_ALWAYS {
      Vec sums[decltype(vectors)::value];
      for (Vec& sum : sums) sum = splat(taps.blank[lane]);
      for (int tap = 0; tap < Taps::kCount; ++tap) {
        if (!taps.is_inside[tap][lane]) continue;
        const float* pixel = batch.grid + taps.offsets[tap][lane] + first;
        JAXPAD_UNROLL
        for (Int i = 0; i < decltype(vectors)::value; ++i)
          sums[i] += taps.weights[tap][lane] * load(pixel + i * kLanes, n);
      }
      JAXPAD_UNROLL
      for (Int i = 0; i < decltype(vectors)::value; ++i)
        store(batch.samples + lane * batch.channels + first + i * kLanes, sums[i], n);
    });
  }
}

template <class Taps>
JAXPAD_INLINE void sample_along_positions(const Taps& taps, const Batch& batch) {
  batch.for_planes([&](auto channels, const float* grid, float* samples) JAXPAD_ALWAYS {
    constexpr int kChannels = decltype(channels)::value;
    Vec sums[kChannels];
    for (Vec& sum : sums) sum = taps.blank;
    for (int tap = 0; tap < Taps::kCount; ++tap) {
      Vec pixels[kChannels];
      gather_columns(grid, taps.offsets[tap], batch.pixels, pixels);
      JAXPAD_UNROLL
      for (int c = 0; c < kChannels; ++c)
        sums[c] += taps.weights[tap] * Vec(IntVec(pixels[c]) & taps.is_inside[tap]);
    }
    store_columns(samples, batch.lanes, sums);
  });
}

// The gradient of a tap's weight is the product of its pixel with the position's cotangent.
template <class Taps>
void agree_along_channels(const Taps& taps, const Batch batch, Vec (&gradients)[Taps::kCount]) {
  for (Int lane = 0; lane < batch.lanes; ++lane) {
    const float* cotangent = batch.samples + lane * batch.channels;
    for (int tap = 0; tap < Taps::kCount; ++tap) {
      const float* pixel = batch.grid + taps.offsets[tap][lane];
      Vec sum{};
      for_vectors(batch.channels, [&](Int c, Int n) JAXPAD_ALWAYS {
        sum += load(pixel + c, n) * load(cotangent + c, n);
      });
      gradients[tap][lane] = sum_lanes(sum);
    }
  }
}

template <class Taps>
JAXPAD_INLINE void agree_along_positions(const Taps& taps, const Batch& batch,
                                         Vec (&gradients)[Taps::kCount]) {
  batch.for_planes([&](auto channels, const float* grid, const float* samples) JAXPAD_ALWAYS {
    constexpr int kChannels = decltype(channels)::value;
    Vec cotangents[kChannels], pixels[kChannels];
    load_columns(samples, batch.lanes, cotangents);
    for (int tap = 0; tap < Taps::kCount; ++tap) {
      gather_columns(grid, taps.offsets[tap], batch.pixels, pixels);
      JAXPAD_UNROLL
      for (int c = 0; c < kChannels; ++c) gradients[tap] += cotangents[c] * pixels[c];
    }
  });
}

// Calls `add(lane, offset, weight)` for the taps whose offsets lie in a range, in their order.
template <class Taps, class Add>
JAXPAD_INLINE void for_taps_within(const Taps& taps, Int lanes, int begin, int end, Add add) {
  IntVec is_within[Taps::kCount], has_some{}, lacks_some{};
  for (int tap = 0; tap < Taps::kCount; ++tap) {
    const IntVec offsets = bits_at<IntVec>(taps.offsets[tap]);
    is_within[tap] = taps.is_inside[tap] & (offsets >= begin) & (offsets < end);
    has_some |= is_within[tap];
    lacks_some |= ~is_within[tap];
  }
  if (!any(has_some)) return;
  const bool has_all = !any(lacks_some);
  for (Int lane = 0; lane < lanes; ++lane) {
    JAXPAD_UNROLL
    for (int tap = 0; tap < Taps::kCount; ++tap) {
      if (has_all || is_within[tap][lane])
        add(lane, taps.offsets[tap][lane], taps.weights[tap][lane]);
    }
  }
}

template <class Taps>
void spread_along_channels(const Taps& taps, const Batch batch, Int begin, Int end) {
  const auto add = [&](Int lane, Int offset, float weight) {
    float *pixel = batch.grid + offset, *cotangent = batch.samples + lane * batch.channels;
    for_vectors(batch.channels, [&](Int c, Int n) JAXPAD_ALWAYS {
      store(pixel + c, load(pixel + c, n) + weight * load(cotangent + c, n), n);
    });
  };
  for_taps_within(taps, batch.lanes, begin, end, add);
}

template <class Taps>
JAXPAD_INLINE void spread_one_by_one(const Taps& taps, const Batch& batch, Int begin, Int end) {
  batch.for_planes([&](auto channels, float* __restrict grid, const float* __restrict samples)
                       JAXPAD_ALWAYS {
                         constexpr int kChannels = decltype(channels)::value;
                         const auto add = [&](Int lane, Int offset, float weight) JAXPAD_ALWAYS {
                           float* pixel = grid + offset;
                           JAXPAD_UNROLL
                           for (int c = 0; c < kChannels; ++c)
                             pixel[c] += weight * samples[lane * kChannels + c];
                         };
                         for_taps_within(taps, batch.lanes, begin, end, add);
                       });
}

}  // namespace

void sample(const Threads& threads, const Sampling& call) {
  for_all_batches(threads, call, [](const auto& taps, const Batch& batch, Int) JAXPAD_ALWAYS {
    batch.has_many_channels_last() ? sample_along_channels(taps, batch)
                                   : sample_along_positions(taps, batch);
  });
}

void sample_slopes(const Threads& threads, const Sampling& call, const Array& slopes) {
  require(slopes.type == Type::kFloat32 && slopes.size() == call.positions.size(),
          "the slopes do not fit");
  const auto body = [&](const auto& taps, const Batch& batch, Int place) JAXPAD_ALWAYS {
    constexpr int kCount = std::decay_t<decltype(taps)>::kCount;
    Vec gradients[kCount];
    JAXPAD_UNROLL
    for (Vec& gradient : gradients) gradient = Vec{};
    batch.has_many_channels_last() ? agree_along_channels(taps, batch, gradients)
                                   : agree_along_positions(taps, batch, gradients);
    for (int tap = 0; tap < kCount; ++tap)
      gradients[tap] = Vec(IntVec(gradients[tap]) & taps.is_inside[tap]);
    taps.store_slopes(gradients, slopes.as<float>() + place, batch.lanes);
  };
  for_all_batches(threads, call, body);
}

// With few items, each is cut into bands of pixels, and every band goes through all the positions.
// So a pixel gets its terms in one order, however many threads there are.
void sample_spread(const Threads& threads, const Sampling& call) {
  check(call);
  const Int items = call.grid.outer, pixels = call.grid.positions(), channels = call.grid.inner;
  const Int bands = std::min(ceil_div(threads.count, items), pixels);
  const Int planes = call.channels_first ? channels : 1, depth = channels / planes;
  const auto run = [&](NoState, Int first, Int last) {
    for (Int task = first; task < last; ++task) {
      const Int item = task / bands, band = task % bands;
      const Int begin = band * pixels / bands * depth, end = (band + 1) * pixels / bands * depth;
      for (Int plane = 0; plane < planes; ++plane)
        clear(call.grid.as<float>() + (item * channels + plane) * pixels + begin, end - begin);
      const auto body = [=](const auto& taps, const Batch& batch, Int) JAXPAD_ALWAYS {
        batch.has_many_channels_last() ? spread_along_channels(taps, batch, begin, end)
                                       : spread_one_by_one(taps, batch, begin, end);
      };
      for_batches(call, item, 0, call.positions.positions(), body);
    }
  };
  parallel_ranges<NoState>(threads, items * bands, 4 * call.samples.size() + call.grid.size(), run);
}

}  // namespace jaxpad
