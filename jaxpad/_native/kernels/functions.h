// The functions that activations are made of, for whole vectors. Each keeps NaN, and is right to a
// few units in the last place. The polynomials are least-squares fits at Chebyshev's points.
#pragma once

#include "simd.h"

namespace jaxpad {

// The terms go from the highest power down.
template <size_t kTerms>
JAXPAD_INLINE Vec polynomial(Vec x, const float (&terms)[kTerms]) {
  Vec sum = splat(terms[0]);
  JAXPAD_UNROLL
  for (size_t i = 1; i < kTerms; ++i) sum = sum * x + terms[i];
  return sum;
}

// exp(x) is power * (1 + rest), where `power` is a power of two, zero or infinite.
struct Exponential {
  Vec power, rest;

  JAXPAD_INLINE explicit Exponential(Vec x) {
    constexpr float kRounder = 3 << 22, kLog2 = 0.693359375f, kRestOfLog2 = -2.12194440e-4f;
    constexpr float kTerms[] = {0.00139336435f, 0.00836317557f, 0.041666465f, 0.16666577f, 0.5f};
    x = at_most(at_least(x, splat(-88.f)), splat(88.8f));
    const Vec rounded = x * 1.44269504f + kRounder, twos = rounded - kRounder;
    const Vec small = x - twos * kLog2 - twos * kRestOfLog2;
    power = Vec((BitVec(rounded) + 127) << 23);
    rest = small + small * small * polynomial(small, kTerms);
  }

  JAXPAD_INLINE Vec value() const { return power * (1 + rest); }
  JAXPAD_INLINE Vec less_one() const { return power * rest + (power - 1); }
};

// The power of two would overflow a little before the result does.
JAXPAD_INLINE Vec exponential(Vec x) {
  const IntVec is_large = x > 80;
  return Exponential(is_large ? x - 1 : x).value() * (is_large ? splat(2.71828183f) : splat(1));
}

JAXPAD_INLINE Vec exponential_less_one(Vec x) {
  const IntVec is_large = x > 80;
  const Vec result = Exponential(is_large ? x - 1 : x).less_one();
  return x > 89 ? splat(-kLowest) : is_large ? result * 2.71828183f : result;
}

// 1 + x is 2^twos (1 + rest), with a small `rest`. Its logarithm is the series of a hyperbolic
// arctangent. Where `twos` is zero, x itself has the digits that the sum loses.
JAXPAD_INLINE Vec logarithm_of_one_more(Vec x) {
  constexpr float kTerms[] = {1.f / 9, 1.f / 7, 1.f / 5, 1.f / 3, 1};
  const Vec sum = 1 + x;
  const IntVec twos = (magnitude(sum) - IntVec(splat(0.70710678f))) >> 23;
  const Vec rest = twos == 0 ? x : Vec(BitVec(sum) - (BitVec(twos) << 23)) - 1;
  const Vec share = 1 / (2 + rest), ratio = rest * share;
  const Vec result = __builtin_convertvector(twos, Vec) * 0.69314718f +
                     2 * share * polynomial(ratio * ratio, kTerms) * rest;
  const Vec special = sum < 0 ? splat(__builtin_nanf("")) : sum == 0 ? splat(kLowest) : x;
  const IntVec is_finite = (sum > 0) & (sum < -kLowest);
  return is_finite ? result : special;
}

JAXPAD_INLINE Vec logistic(Vec x) { return 1 / (1 + Exponential(-x).value()); }

JAXPAD_INLINE Vec silu(Vec x) { return x / (1 + Exponential(-x).value()); }

JAXPAD_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec less_one = Exponential(at_most(2 * x, splat(20.f))).less_one();
  return less_one / (less_one + 2);
}

// For x >= 0, erfc(x) exp(x^2) is smooth in t = 2 / (2 + x).
JAXPAD_INLINE Vec complementary_error(Vec x) {
  constexpr float kTerms[] = {-0.0601087077f, 0.289446101f,   -0.496829576f,
                              0.288515146f,   -0.0333990199f, 0.205360429f,
                              0.242479379f,   0.282453842f,   0.282082358f};
  const Vec t = 2 / (2 + Vec(magnitude(x)));
  const Vec tail = t * polynomial(t, kTerms) * Exponential(-x * x).value();
  return x < 0 ? 2 - tail : tail;
}

}  // namespace jaxpad
