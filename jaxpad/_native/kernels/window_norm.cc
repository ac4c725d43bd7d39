// The Euclidean norm of each window, and its gradient, with vectors along the channels.
#include "kernels.h"
#include "parallel.h"
#include "simd.h"

namespace jaxpad {
namespace {

using Offsets = std::vector<Int>;

void check(const Array& x, const Windows& windows, const Array& norms) {
  require(x.type == Type::kFloat32 && norms.type == x.type && x.outer == norms.outer &&
              x.inner == norms.inner,
          "the input and the norms do not fit together");
  for (const Window& w : windows) {
    for (Int n : {w.size, w.stride, w.dilation}) require_small(n, 1);
    require_small(w.before);
    require(w.size <= 1024, "a window is too long");
  }
}

// The taps of window `position` that lie below `limit`, or, if `backwards`, the windows below
// `limit` that read the input at `position`.
void partners(Offsets& found, const Window& w, Int position, Int limit, bool backwards) {
  found.clear();
  for (Int tap = 0; tap < w.size; ++tap) {
    const Int offset = tap * w.dilation - w.before;
    if (backwards && (position - offset) % w.stride) continue;
    const Int other = backwards ? (position - offset) / w.stride : position * w.stride + offset;
    if (0 <= other && other < limit) found.push_back(other);
  }
}

// Calls `body(pixel, others)` for each pixel of `own`, with the offsets of its partners in `other`.
template <class Body>
void for_pixels(const Threads& threads, const Array& own, const Array& other,
                const Windows& windows, bool backwards, Body body) {
  std::array<std::vector<Offsets>, kRank> tables;
  for (int a = 0; a < kRank; ++a) {
    tables[a].resize(own.spatial[a]);
    for (Int i = 0; i < own.spatial[a]; ++i)
      partners(tables[a][i], windows[a], i, other.spatial[a], backwards);
  }
  const Int plane = own.spatial[0] * own.spatial[1];
  parallel_ranges<Offsets>(
      threads, own.outer * plane, own.size(), [&](Offsets& others, Int begin, Int end) {
        for (Int line = begin; line < end; ++line) {
          const Offsets &depth = tables[0][line % plane / own.spatial[1]],
                        &height = tables[1][line % own.spatial[1]];
          const Int item = line / plane * other.spatial[0];
          for (Int i = 0; i < own.spatial[2]; ++i) {
            others.clear();
            for (const Int d : depth) {
              for (const Int h : height) {
                const Int row = ((item + d) * other.spatial[1] + h) * other.spatial[2];
                for (const Int w : tables[2][i]) others.push_back((row + w) * other.inner);
              }
            }
            body((line * own.spatial[2] + i) * own.inner, others);
          }
        }
      });
}

// A power of two that brings `largest` near 1, so that no square overflows or vanishes.
JAXPAD_INLINE Vec scale_for(IntVec largest) {
  constexpr int kOne = 127 << 23, kLeast = 1 << 23;
  const IntVec scale = 2 * kOne - (largest & 0x7f800000);
  return Vec(scale > kLeast ? scale : kLeast);
}

}  // namespace

void window_norm(const Threads& threads, const Array& x, const Windows& windows,
                 const Array& norms) {
  check(x, windows, norms);
  for_pixels(threads, norms, x, windows, false, [&](Int pixel, const Offsets& taps) {
    for_vectors(x.inner, [&](Int c, Int lanes) JAXPAD_ALWAYS {
      IntVec largest{};
      for (const Int tap : taps) {
        const IntVec magnitude = IntVec(load(x.as<float>() + tap + c, lanes)) & 0x7fffffff;
        largest = magnitude > largest ? magnitude : largest;
      }
      const Vec scale = scale_for(largest);
      Vec sum{};
      for (const Int tap : taps) {
        const Vec term = load(x.as<float>() + tap + c, lanes) * scale;
        sum += term * term;
      }
      store(norms.as<float>() + pixel + c, square_root(sum) / scale, lanes);
    });
  });
}

void norm_gradient(const Threads& threads, const Array& cotangent, const Array& x,
                   const Array& norms, const Windows& windows, const Array& result) {
  check(x, windows, norms);
  require(cotangent.type == x.type && cotangent.size() == norms.size() && result.type == x.type &&
              result.size() == x.size(),
          "the gradients do not fit");
  for_pixels(threads, x, norms, windows, true, [&](Int pixel, const Offsets& readers) {
    for_vectors(x.inner, [&](Int c, Int lanes) JAXPAD_ALWAYS {
      const Vec value = load(x.as<float>() + pixel + c, lanes);
      Vec sum{};
      for (const Int reader : readers) {
        const Vec norm = load(norms.as<float>() + reader + c, lanes);
        sum += select(equal(norm, Vec{}), Vec{}, value / norm) *
               load(cotangent.as<float>() + reader + c, lanes);
      }
      store(result.as<float>() + pixel + c, sum, lanes);
    });
  });
}

}  // namespace jaxpad
