#include "toom.h"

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
  JAXPAD_UNROLL for (int k = first; k < kCount; k += kStride) {
    if (weights[k] == 0) continue;
    sum = is_empty ? weights[k] * terms[k] : sum + weights[k] * terms[k];
    is_empty = false;
  }
  return sum;
}

// Calls `body(inputs, outputs, column)` on each vector of each line.
template <int kInputs, int kOutputs, class Body>
JAXPAD_INLINE void for_lines(const Pass& given, Body body) {
  const Pass pass = given;
  for (Int line = 0; line < pass.count; ++line) {
    const float* from = pass.from + line * pass.from_line;
    float* to = pass.to + line * pass.to_line;
    for (Int i = 0; i < pass.width; i += kLanes) {
      Vec in[kInputs], out[kOutputs];
      JAXPAD_UNROLL for (int k = 0; k < kInputs; ++k) in[k] =
          in_register(load(from + k * pass.from_point + i));
      body(in, out, i);
      JAXPAD_UNROLL for (int k = 0; k < kOutputs; ++k) store(to + k * pass.to_point + i, out[k]);
    }
  }
}

template <int kInputs, int kPoints, bool kPrepares>
bool to_points(const Pass& pass) {
  using P = Points<kPoints>;
  for_lines<kInputs, kPoints>(pass, [](const auto& in, auto& out, Int) JAXPAD_ALWAYS {
    constexpr auto kMatrix = kPrepares ? P::lagrange() : P::powers();
    JAXPAD_UNROLL for (int i = 0; i < 2 * P::kPairs; i += 2) {
      const Vec even = dot<2>(kMatrix[i], in, 0), odd = dot<2>(kMatrix[i], in, 1);
      out[i] = even + odd;
      out[i + 1] = even - odd;
    }
    if constexpr (P::kHasZero) out[kPoints - 2] = dot<1>(kMatrix[kPoints - 2], in, 0);
    out[kPoints - 1] = kPrepares ? dot<1>(kMatrix[kPoints - 1], in, 0) : in[kInputs - 1];
  });
  return true;
}

template <int kPoints, int kOutputs>
bool from_points(const Pass& pass) {
  using P = Points<kPoints>;
  BitVec faults{};
  const float* bias = pass.bias;
  for_lines<kPoints, kOutputs>(pass, [&](const auto& in, auto& out, Int column) JAXPAD_ALWAYS {
    constexpr auto kPowers = P::powers();
    const Vec start = bias ? load(bias + column) : Vec{};
    JAXPAD_UNROLL for (int k = 0; k < kOutputs; ++k) {
      out[k] = start;
      JAXPAD_UNROLL for (int i = 0; i < 2 * P::kPairs; i += 2) {
        out[k] += kPowers[i][k] * (k % 2 ? in[i] - in[i + 1] : in[i] + in[i + 1]);
      }
    }
    if constexpr (P::kHasZero) out[0] += in[kPoints - 2];
    out[kOutputs - 1] += in[kPoints - 1];
    JAXPAD_UNROLL for (const Vec& value : out) faults |= BitVec(value - value);
  });
  constexpr BitVec kNone{};
  return std::memcmp(&faults, &kNone, sizeof faults) == 0;
}

// Calls `body` with both numbers as constants. Only some have code.
template <class Body>
Step with_form(Int coefficients, Int points, Body body) {
  Step step = nullptr;
  with_constant<kMostPoints>(points, [&](auto p) {
    with_constant<5>(coefficients, [&](auto c) {
      if constexpr ((p == 1 && c == 1) || (p > 3 && p != 5 && c > 1 && c < p)) {
        if (p == points && c == coefficients) step = body(c, p);
      }
    });
  });
  require(step, "there is no such form");
  return step;
}

}  // namespace

Transform evaluate(Int coefficients, Int points) {
  const auto pick = [](auto c, auto p) -> Step { return to_points<c, p, false>; };
  return {with_form(coefficients, points, pick), coefficients, points};
}

Transform prepare(Int points) {
  const auto pick = [](auto, auto p) -> Step { return to_points<p, p, true>; };
  return {with_form(std::min<Int>(points, 2), points, pick), points, points};
}

Transform combine(Int points, Int coefficients) {
  const auto pick = [](auto c, auto p) -> Step { return from_points<p, c>; };
  return {with_form(coefficients, points, pick), points, coefficients};
}

}  // namespace jaxpad
