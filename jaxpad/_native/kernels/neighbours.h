// The pixels around a vector of positions, and their weights, as _arrays/neighbours.py finds them.
#pragma once

#include <cmath>

#include "columns.h"
#include "kernels.h"

namespace jaxpad {

// What is the same for all the positions on one axis.
struct Ruler : SampledAxis {
  float length;
  float period;               // It is 0 if the border does not repeat.
  float origin, unit, shift;  // A coordinate lies at (coordinate - origin) * unit + shift.

  Ruler() = default;
  Ruler(SampledAxis axis, Int pixels, Frame frame) : SampledAxis(axis), length(pixels) {
    period = mode == Mode::kWrap        ? length
             : mode == Mode::kSymmetric ? 2 * length
             : mode == Mode::kReflect   ? std::max(2 * length - 2, 1.0f)
                                        : 0;
    origin = frame == Frame::kCorners || frame == Frame::kEdges ? -1 : 0;
    unit = frame == Frame::kCorners ? (length - 1) / 2 : frame == Frame::kEdges ? length / 2 : 1;
    shift = frame == Frame::kEdges ? -0.5f : 0;
  }

  // The pixel that a whole position reads, or -1 where a constant border lies.
  JAXPAD_INLINE IntVec source(Vec whole) const {
    const float last = length - 1;
    if (mode == Mode::kConstant) return to_ints(whole) | (whole < 0) | (whole > last);
    if (mode == Mode::kEdge) return to_ints(at_most(at_least(whole, Vec{}), splat(last)));
    Vec phase = whole - nearest_even(whole / period) * period;
    phase = phase < 0 ? phase + period : phase;
    return to_ints(phase > last ? period - (mode == Mode::kSymmetric) - phase : phase);
  }
};

// Along one axis, where a position has 1, 2 or 4 taps.
template <int kTaps>
struct AxisNeighbours {
  IntVec indices[kTaps];
  Vec weights[kTaps], slopes[kTaps];
  IntVec is_lost;  // For NaN, and for an infinity on an axis that repeats.

  // `start` is whole. It is added last, so that it rounds nothing off the move.
  JAXPAD_INLINE void find(const Ruler& ruler, float cubic_coefficient, Vec start, Vec move) {
    is_lost = magnitude(move) >= kInfinity + (ruler.period == 0);
    move = Vec(IntVec(move) & ~is_lost);
    if (ruler.period == 0) move = at_most(at_least(move, -4 - start), ruler.length + 4 - start);
    Vec whole = kTaps == 1 ? nearest_even(move) : round_down(move);
    const Vec fraction = move - whole;
    weigh(fraction, cubic_coefficient);
    if constexpr (kTaps == 1) {  // A tie goes to the even pixel, not by the even move.
      const IntVec is_odd_tie = (Vec(magnitude(fraction)) == 0.5f) & ((to_ints(start) & 1) == 1);
      whole += Vec(IntVec(2 * fraction) & is_odd_tie);
    }

    if (ruler.period != 0 && any(Vec(magnitude(whole)) > 0x1p22f))
      whole = remainders(whole, ruler.period);
    whole += start;
    JAXPAD_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const float step = tap - kTaps / 4;
      indices[tap] = ruler.is_picked && step != 0 ? IntVec{} - 1 : ruler.source(whole + step);
    }
  }

 private:
  __attribute__((cold, noinline)) static Vec remainders(Vec v, float period) {
    for (int lane = 0; lane < kLanes; ++lane) v[lane] = std::fmod(v[lane], period);
    return v;
  }

  JAXPAD_INLINE void weigh(Vec fraction, [[maybe_unused]] float a) {
    if constexpr (kTaps == 1) {
      weights[0] = splat(1), slopes[0] = Vec{};
    } else if constexpr (kTaps == 2) {
      weights[0] = 1 - fraction, slopes[0] = splat(-1);
      weights[1] = fraction, slopes[1] = splat(1);
    } else {  // Keys's cubic, whose two sides mirror each other.
      JAXPAD_UNROLL
      for (int side = 0; side < 2; ++side) {
        const Vec d = side ? 1 - fraction : fraction;
        const float sign = side ? -1 : 1;
        weights[1 + side] = (d - 1) * ((a + 2) * d * d - d - 1);
        slopes[1 + side] = sign * d * (3 * (a + 2) * d - 2 * (a + 3));
        weights[3 * side] = a * d * (d - 1) * (d - 1);
        slopes[3 * side] = sign * a * (d - 1) * (3 * d - 1);
      }
    }
  }
};

// Along all the axes. The taps are numbered in row-major order.
template <int kRankOfPositions, int kTapsPerAxis>
class Neighbours {
 public:
  static constexpr int kAxes = kRankOfPositions;
  static constexpr int kCount = 1 << (kTapsPerAxis / 2 * kAxes);

  // In floats. A tap that reads no pixel has the offset 0.
  alignas(Vec) std::int32_t offsets[kCount][kLanes];
  IntVec is_inside[kCount];
  Vec weights[kCount];
  Vec blank;  // What a sum starts from: NaN for a position that is lost, and otherwise 0.

  explicit Neighbours(const Sampling& call)
      : frame_(call.frame), cubic_coefficient_(call.cubic_coefficient) {
    Int pitch = call.channels_first ? 1 : call.grid.inner;
    for (int a = kAxes - 1, axis = kRank - 1; a >= 0; --a, --axis) {
      rulers_[a] = Ruler(call.axes[axis], call.grid.spatial[axis], frame_);
      pitches_[a] = pitch;
      pitch *= call.grid.spatial[axis];
    }
  }

  // `coordinates` are those of `lanes` positions, which start at number `first` in their item.
  JAXPAD_INLINE void find(const float* coordinates, Int first, Int lanes) {
    Vec columns[kAxes], starts_of_moves[kAxes] = {};
    load_columns(coordinates, lanes, columns);
    if (frame_ == Frame::kMoves) find_own_positions(starts_of_moves, first);
    IntVec is_lost{};
    JAXPAD_UNROLL
    for (int a = 0; a < kAxes; ++a) {
      const Ruler& ruler = rulers_[a];
      const Vec coordinate = is_reversed() ? columns[kAxes - 1 - a] : columns[a];
      along_[a].find(ruler, cubic_coefficient_, starts_of_moves[a],
                     (coordinate - ruler.origin) * ruler.unit + ruler.shift);
      is_lost |= along_[a].is_lost;
    }
    blank = Vec(is_lost & 0x7fc00000);

    IntVec starts[kAxes][kTapsPerAxis];  // They are negative in a constant border.
    for (int a = 0; a < kAxes; ++a) {
      for (int i = 0; i < kTapsPerAxis; ++i) starts[a][i] = along_[a].indices[i] * pitches_[a];
    }
    JAXPAD_UNROLL
    for (int tap = 0; tap < kCount; ++tap) {
      IntVec offset{}, signs = is_lost;
      Vec weight = splat(1);
      JAXPAD_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        offset += starts[a][digit(tap, a)];
        signs |= starts[a][digit(tap, a)];
        weight *= along_[a].weights[digit(tap, a)];
      }
      is_inside[tap] = signs >= 0;
      weights[tap] = weight;
      store_bits(offsets[tap], offset & is_inside[tap], kLanes);
    }
  }

  // From the gradients of the taps' weights to those of the coordinates.
  JAXPAD_INLINE void store_slopes(const Vec (&gradients)[kCount], float* to, Int lanes) const {
    Vec sums[kAxes] = {}, columns[kAxes];
    JAXPAD_UNROLL
    for (int tap = 0; tap < kCount; ++tap) {
      JAXPAD_UNROLL
      for (int a = 0; a < kAxes; ++a) {
        Vec slope = along_[a].slopes[digit(tap, a)];
        for (int other = 0; other < kAxes; ++other)
          if (other != a) slope *= along_[other].weights[digit(tap, other)];
        sums[a] += slope * gradients[tap];
      }
    }
    for (int a = 0; a < kAxes; ++a) sums[a] *= rulers_[a].unit;
    for (int a = 0; a < kAxes; ++a) columns[a] = is_reversed() ? sums[kAxes - 1 - a] : sums[a];
    store_columns(to, lanes, columns);
  }

 private:
  static constexpr int digit(int tap, int axis) {
    return (tap >> (kTapsPerAxis / 2 * (kAxes - 1 - axis))) % kTapsPerAxis;
  }

  bool is_reversed() const { return frame_ == Frame::kCorners || frame_ == Frame::kEdges; }

  JAXPAD_INLINE void find_own_positions(Vec (&positions)[kAxes], Int first) const {
    Vec carry = __builtin_convertvector(kLaneNumbers, Vec);
    JAXPAD_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) {
      const float length = rulers_[a].length;
      const Vec own = carry + float(first % Int(length));
      first /= Int(length);
      carry = round_down(own / length);
      positions[a] = own - carry * length;
    }
  }

  Frame frame_;
  float cubic_coefficient_;
  Ruler rulers_[kAxes];
  std::int32_t pitches_[kAxes];
  AxisNeighbours<kTapsPerAxis> along_[kAxes];
};

}  // namespace jaxpad
