#include "toom.h"

#include "simd.h"

namespace jaxpad {
namespace {

// The points come as pairs p and -p, whose sums share their even and their odd halves. Then comes
// 0 if the number is even, and last infinity. These pairs gave the least rounding error.
template <int kPoints>
struct Points {
  static constexpr int kPairs = (kPoints - 1) / 2;
  static constexpr bool kHasZero = kPoints % 2 == 0;

  static constexpr double point(int i) {
    constexpr double kOfPairs[][3] = {{}, {1}, {2. / 3, 3. / 2}, {3. / 8, 1, 2}};
    return i < 2 * kPairs ? kOfPairs[kPairs][i / 2] * (i % 2 ? -1 : 1) : 0;
  }

  using Matrix = std::array<std::array<float, kPoints>, kPoints>;

  // Row i holds the powers of point i.
  static constexpr Matrix powers() {
    Matrix m{};
    for (int i = 0; i < kPoints - 1; ++i) {
      double power = 1;
      for (int k = 0; k < kPoints; ++k, power *= point(i)) m[i][k] = power;
    }
    return m;
  }

  // Row i holds the polynomial that is 1 at point i, and 0 at the others.
  static constexpr Matrix lagrange() {
    Matrix m{};
    for (int i = 0; i < kPoints; ++i) {
      double terms[kPoints] = {1};
      for (int j = 0; j < kPoints - 1; ++j) {
        if (j == i) continue;
        const double scale = i < kPoints - 1 ? point(i) - point(j) : 1;
        for (int k = kPoints - 1; k >= 0; --k) {
          terms[k] = ((k ? terms[k - 1] : 0) - point(j) * terms[k]) / scale;
        }
      }
      for (int k = 0; k < kPoints; ++k) m[i][k] = terms[k] * terms[k] < 1e-20 ? 0 : terms[k];
    }
    return m;
  }
};

// The sum of every `kStride`-th term from `first` on. The compiler drops those of weight zero.
template <int kStride, int kCount, class Row>
JAXPAD_INLINE Vec dot(const Row& weights, const Vec (&terms)[kCount], int first) {
  Vec sum{};
  bool is_empty = true;
  JAXPAD_UNROLL
  for (int k = first; k < kCount; k += kStride) {
    if (weights[k] == 0) continue;
    sum = is_empty ? weights[k] * terms[k] : sum + weights[k] * terms[k];
    is_empty = false;
  }
  return sum;
}

// Along one axis.
template <bool kOfInputs, int kCount, int kPoints>
JAXPAD_INLINE void evaluate(const Vec (&in)[kCount], Vec (&out)[kPoints]) {
  using P = Points<kPoints>;
  constexpr auto kMatrix = kOfInputs ? P::lagrange() : P::powers();
  JAXPAD_UNROLL
  for (int i = 0; i < 2 * P::kPairs; i += 2) {
    const Vec even = dot<2>(kMatrix[i], in, 0), odd = dot<2>(kMatrix[i], in, 1);
    out[i] = even + odd;
    out[i + 1] = even - odd;
  }
  if constexpr (P::kHasZero) out[kPoints - 2] = dot<1>(kMatrix[kPoints - 2], in, 0);
  out[kPoints - 1] = kOfInputs ? dot<1>(kMatrix[kPoints - 1], in, 0) : in[kCount - 1];
}

template <int kPoints, int kCount>
JAXPAD_INLINE void combine(const Vec (&in)[kPoints], Vec (&out)[kCount]) {
  using P = Points<kPoints>;
  constexpr auto kPowers = P::powers();
  if constexpr (kPoints == 1) return void(out[0] = in[0]);
  JAXPAD_UNROLL
  for (int k = 0; k < kCount; ++k) {
    JAXPAD_UNROLL
    for (int i = 0; i < 2 * P::kPairs; i += 2) {
      const Vec term = kPowers[i][k] * (k % 2 ? in[i] - in[i + 1] : in[i] + in[i + 1]);
      out[k] = i ? out[k] + term : term;
    }
  }
  if constexpr (P::kHasZero) out[0] += in[kPoints - 2];
  out[kCount - 1] += in[kPoints - 1];
}

// Calls `body(pixels, points)` for each vector of each tile.
template <class Body>
JAXPAD_INLINE void for_squares(const Squares& s, Body body) {
  float* points = s.points;
  for (const Int corner : s.corners) {
    for (Int i = 0; i < s.width; i += kLanes, points += kLanes) body(s.pixels + corner + i, points);
  }
}

template <bool kOfInputs, bool kWithEnergy, int kRows, int kColumns, int kHigh, int kWide>
void to_points(const Squares& given) {
  const Squares s = given;
  for_squares(s, [&](float* row, float* point) JAXPAD_ALWAYS {
    Vec between[kWide][kRows], energies[2] = {};
    JAXPAD_UNROLL
    for (int h = 0; h < kRows; ++h, advance(row, s.row_pitch)) {
      Vec in[kColumns], out[kWide];
      JAXPAD_UNROLL
      for (int w = 0; w < kColumns; ++w) in[w] = in_register(load(row + w * s.column_pitch));
      if constexpr (kWithEnergy) {
        JAXPAD_UNROLL
        for (int w = 0; w < kColumns; ++w) energies[w % 2] += in[w] * in[w];
      }
      evaluate<kOfInputs>(in, out);
      JAXPAD_UNROLL
      for (int w = 0; w < kWide; ++w) between[w][h] = out[w];
    }
    JAXPAD_UNROLL
    for (const auto& column : between) {
      Vec out[kHigh];
      evaluate<kOfInputs>(column, out);
      JAXPAD_UNROLL
      for (int h = 0; h < kHigh; ++h, advance(point, s.point_pitch)) store(point, out[h]);
    }
    if constexpr (kWithEnergy) store(point, energies[0] + energies[1]);
  });
}

// One vector of one tile. It raises each pixel's `sizes` to its magnitudes, and returns the
// points'.
template <bool kOfWeights, int kRows, int kColumns, int kHigh, int kWide>
JAXPAD_INLINE IntVec leave_points(const Squares& s, float* row, float* point, Vec bias,
                                  float rounding, IntVec (&sizes)[kRows * kColumns]) {
  Vec between[kRows][kWide];
  IntVec peak{};
  JAXPAD_UNROLL
  for (int w = 0; w < kWide; ++w) {
    Vec in[kHigh], out[kRows];
    JAXPAD_UNROLL
    for (int h = 0; h < kHigh; ++h, advance(point, s.point_pitch)) {
      in[h] = in_register(load(point));
      peak = larger(peak, magnitude(in[h]));
    }
    combine(in, out);
    JAXPAD_UNROLL
    for (int h = 0; h < kRows; ++h) between[h][w] = out[h];
  }
  // The points are sums over many tiles. Those can cancel, but their rounding does not.
  if constexpr (kOfWeights) peak = larger(peak, magnitude(square_root(load(point))));
  const IntVec noise = IntVec(Vec(peak) * rounding);
  JAXPAD_UNROLL
  for (int h = 0; h < kRows; ++h, advance(row, s.row_pitch)) {
    Vec out[kColumns];
    combine(between[h], out);
    JAXPAD_UNROLL
    for (int w = 0; w < kColumns; ++w) {
      const IntVec size = magnitude(out[w]);
      sizes[h * kColumns + w] = larger(sizes[h * kColumns + w], size);
      store(row + w * s.column_pitch,
            kOfWeights ? Vec(IntVec(out[w]) & (size >= noise)) : out[w] + bias);
    }
  }
  return peak;
}

template <bool kOfWeights, int kRows, int kColumns, int kHigh, int kWide>
void from_points(const Squares& given, const Scrutiny& scrutiny) {
  constexpr float kMayOverflow = 1e36f;
  const Squares s = given;
  const float least_pixel = scrutiny.least_pixel, rounding = scrutiny.rounding;
  float* points = s.points;
  Int number = 0;
  for (const Int corner : s.corners) {
    IntVec sizes[kRows * kColumns] = {}, peak{};
    for (Int i = 0; i < s.width; i += kLanes, points += kLanes) {
      const Vec bias = s.bias ? load(s.bias + i) : Vec{};
      peak = larger(peak, leave_points<kOfWeights, kRows, kColumns, kHigh, kWide>(
                              s, s.pixels + corner + i, points, bias, rounding, sizes));
    }
    const IntVec least = least_pixel ? magnitude(Vec(largest_lane(peak)) * least_pixel) : IntVec{};
    IntVec faintest = sizes[0];
    JAXPAD_UNROLL
    for (const IntVec size : sizes) faintest = smaller(faintest, size);
    // Most tiles are cleared at once, by a lane that is large enough in every pixel.
    if (!any(faintest >= least) || any(peak >= magnitude(splat(kMayOverflow)))) {
      for (int pixel = 0; pixel < kRows * kColumns; ++pixel) {
        if (!any(sizes[pixel] >= least) || any(sizes[pixel] >= kInfinity)) {
          scrutiny.doubts.push_back(number + pixel);
        }
      }
    }
    number += kRows * kColumns;
  }
}

template <int kOutputs, int kTaps, bool kIsSquare>
constexpr Transforms transforms() {
  constexpr int kWide = kOutputs + kTaps - 1, kHigh = kIsSquare ? kWide : 1;
  constexpr int kOutputRows = kIsSquare ? kOutputs : 1, kTapRows = kIsSquare ? kTaps : 1;
  return {to_points<true, false, kHigh, kWide, kHigh, kWide>,
          to_points<false, false, kTapRows, kTaps, kHigh, kWide>,
          to_points<true, true, kHigh, kWide, kHigh, kWide>,
          to_points<false, true, kOutputRows, kOutputs, kHigh, kWide>,
          from_points<true, kTapRows, kTaps, kHigh, kWide>,
          from_points<false, kOutputRows, kOutputs, kHigh, kWide>};
}

}  // namespace

Transforms transforms_for(Form height, Form width) {
  const auto is = [](Form form, Int outputs, Int taps) {
    return form.outputs == outputs && form.taps == taps;
  };
  const bool is_square = !is(height, 1, 1);
  require(!is_square || is(height, width.outputs, width.taps), "the two forms differ");
  if (is(width, 2, 3)) return is_square ? transforms<2, 3, true>() : transforms<2, 3, false>();
  if (is(width, 4, 3)) return is_square ? transforms<4, 3, true>() : transforms<4, 3, false>();
  if (is(width, 2, 5)) return is_square ? transforms<2, 5, true>() : transforms<2, 5, false>();
  require(is(width, 4, 4) && !is_square, "there is no such form");
  return transforms<4, 4, false>();
}

}  // namespace jaxpad
