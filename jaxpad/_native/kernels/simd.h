// The vector type. Only this file knows which instructions the build may use.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#include "base.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define JAXPAD_ALWAYS __attribute__((always_inline))
#define JAXPAD_INLINE inline JAXPAD_ALWAYS
#define JAXPAD_UNROLL _Pragma("GCC unroll 24")

namespace jaxpad {

#if defined(__AVX512F__)
constexpr Int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr Int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Int kLanes = 4, kRegisters = 32;
#else
constexpr Int kLanes = 4, kRegisters = 16;
#endif

// NEON can multiply by one lane of a register.
#ifdef __aarch64__
constexpr bool kIsNeon = true;
#else
constexpr bool kIsNeon = false;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = std::int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfVec = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using ByteVec = std::uint8_t __attribute__((vector_size(kLanes)));

template <int... kNumbers>
constexpr IntVec count_lanes(std::integer_sequence<int, kNumbers...>) {
  return IntVec{kNumbers...};
}
constexpr IntVec kLaneNumbers = count_lanes(std::make_integer_sequence<int, kLanes>());

constexpr float kLowest = -std::numeric_limits<float>::infinity();

JAXPAD_INLINE Vec splat(float value) { return value - Vec{}; }

template <class V>
JAXPAD_INLINE V bits_at(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Moves the first `n` elements between memory and a vector. The other lanes load as zero.
template <class V, class T>
JAXPAD_INLINE V load_bits(const T* from, Int n) {
  if (n >= kLanes) return bits_at<V>(from);
#if defined(__AVX512F__)
  const __mmask16 first = (1u << n) - 1;
  if constexpr (sizeof(T) == 4) return V(_mm512_maskz_loadu_epi32(first, from));
  if constexpr (sizeof(T) == 2) return V(_mm256_maskz_loadu_epi16(first, from));
  if constexpr (sizeof(T) == 1) return V(_mm_maskz_loadu_epi8(first, from));
#elif defined(__AVX2__)
  const __m256i first = __m256i(kLaneNumbers < int(n));
  if constexpr (sizeof(T) == 4) return V(_mm256_maskload_epi32((const int*)from, first));
#endif
  T lanes[kLanes] = {};
  JAXPAD_UNROLL
  for (Int i = 0; i < kLanes - 1; ++i)
    if (i < n) lanes[i] = from[i];
  return bits_at<V>(lanes);
}

template <class V, class T>
JAXPAD_INLINE void store_bits(T* to, V v, Int n) {
  if (n >= kLanes) return void(std::memcpy(to, &v, sizeof v));
#if defined(__AVX512F__)
  const __mmask16 first = (1u << n) - 1;
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_epi32(to, first, __m512i(v));
  if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(to, first, __m256i(v));
  if constexpr (sizeof(T) == 1) return _mm_mask_storeu_epi8(to, first, __m128i(v));
#endif
  T lanes[kLanes];
  std::memcpy(lanes, &v, sizeof v);
  JAXPAD_UNROLL
  for (Int i = 0; i < kLanes - 1; ++i)
    if (i < n) to[i] = lanes[i];
}

#if defined(__AVX512F__)
using Mask = __mmask16;
constexpr Mask kAll = 0xffff;
JAXPAD_INLINE Mask equal(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
JAXPAD_INLINE Mask greater_or_nan(Vec a, Vec b) {
  return _kor_mask16(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), _mm512_cmp_ps_mask(a, a, _CMP_UNORD_Q));
}
JAXPAD_INLINE Vec select(Mask m, Vec a, Vec b) { return _mm512_mask_blend_ps(m, b, a); }
JAXPAD_INLINE Vec permute(Vec low, Vec high, IntVec index) {
  return _mm512_permutex2var_ps(low, __m512i(index), high);
}
JAXPAD_INLINE BitVec widen(HalfVec v) {
  return BitVec(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(v)));
}
JAXPAD_INLINE BitVec widen(ByteVec v) {
  return BitVec(_mm512_maskz_cvtepu8_epi32(kAll, __m128i(v)));
}

// Adds the products of two pairs of bfloat16 to each lane, where the CPU can.
inline bool has_pair_products() { return __builtin_cpu_supports("avx512bf16"); }
JAXPAD_INLINE Vec add_pair_products(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
using Mask = IntVec;
JAXPAD_INLINE Mask equal(Vec a, Vec b) { return a == b; }
JAXPAD_INLINE Mask greater_or_nan(Vec a, Vec b) { return (a > b) | (a != a); }
JAXPAD_INLINE Vec select(Mask m, Vec a, Vec b) { return Vec((m & Mask(a)) | (~m & Mask(b))); }
JAXPAD_INLINE Vec permute(Vec low, Vec high, IntVec index) {
#ifdef __AVX2__
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, __m256i(index)),
                          _mm256_permutevar8x32_ps(high, __m256i(index)), Vec(index << 28));
#else
  const float lanes[] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
  return Vec{lanes[index[0]], lanes[index[1]], lanes[index[2]], lanes[index[3]]};
#endif
}
#ifdef __AVX2__  // GCC would convert these lane by lane.
JAXPAD_INLINE BitVec widen(HalfVec v) { return BitVec(_mm256_cvtepu16_epi32(__m128i(v))); }
JAXPAD_INLINE BitVec widen(ByteVec v) {
  return BitVec(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bits_at<std::int64_t>(&v))));
}
#else
template <class V>
JAXPAD_INLINE BitVec widen(V v) {
  return __builtin_convertvector(v, BitVec);
}
#endif

// This gains nothing. It lets every CPU test the code that makes the pairs.
inline bool has_pair_products() { return true; }
JAXPAD_INLINE Vec add_pair_products(Vec sum, Vec a, Vec b) {
  sum += Vec(BitVec(a) << 16) * Vec(BitVec(b) << 16);
  return sum + Vec(BitVec(a) & 0xffff0000) * Vec(BitVec(b) & 0xffff0000);
}
#endif

// Transposes a square, on a CPU that shuffles quickly only within the halves of a vector.
JAXPAD_INLINE bool turn_by_halves([[maybe_unused]] Vec (&square)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  Vec pairs[kLanes], fours[kLanes];
  const auto interleave = [](Vec* to, const Vec* from) JAXPAD_ALWAYS {
    JAXPAD_UNROLL
    for (int v = 0; v < kLanes; v += 2) {
      const int first = v / 4 * 4 + v % 4 / 2;
      to[v] = _mm256_unpacklo_ps(from[first], from[first + 2]);
      to[v + 1] = _mm256_unpackhi_ps(from[first], from[first + 2]);
    }
  };
  interleave(pairs, square);
  interleave(fours, pairs);
  JAXPAD_UNROLL
  for (int v = 0; v < 4; ++v) {
    square[v] = _mm256_permute2f128_ps(fours[v], fours[v + 4], 0x20);
    square[v + 4] = _mm256_permute2f128_ps(fours[v], fours[v + 4], 0x31);
  }
  return true;
#else
  return false;
#endif
}

// Each lane is from 0 to 255.
JAXPAD_INLINE ByteVec to_bytes(IntVec v) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  const __m128i bytes = _mm_packus_epi16(halves, halves);
  return bits_at<ByteVec>(&bytes);
#else
  return __builtin_convertvector(v, ByteVec);
#endif
}

// Keeps the compiler from loading `v` again for each use.
JAXPAD_INLINE Vec in_register(Vec v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(v));  // GCC would also load far ahead, and run out of registers.
#endif
  return v;
}

// Keeps the compiler from working out every address in advance, and spilling them.
template <class T>
JAXPAD_INLINE void advance(T*& pointer, Int pitch) {
  pointer += pitch;
  asm("" : "+r"(pointer));
}

JAXPAD_INLINE Vec square_root(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(kAll, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// A NaN in `v` stays.
JAXPAD_INLINE Vec at_least(Vec v, Vec least) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(kAll, least, v);
#elif defined(__AVX2__)
  return _mm256_max_ps(least, v);
#else
  return least > v ? least : v;
#endif
}

JAXPAD_INLINE Vec at_most(Vec v, Vec most) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(kAll, most, v);
#elif defined(__AVX2__)
  return _mm256_min_ps(most, v);
#else
  return most < v ? most : v;
#endif
}

JAXPAD_INLINE Vec nearest_even(Vec v) {
#if defined(__AVX512F__)
  return _mm512_maskz_roundscale_ps(kAll, v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else  // Floats from 2^23 on are whole already.
  const Vec rounder = Vec((IntVec(v) & ~0x7fffffff) | IntVec(splat(0x1p23f)));
  return Vec(IntVec(v) & 0x7fffffff) < 0x1p23f ? v + rounder - rounder : v;
#endif
}

JAXPAD_INLINE Vec round_down(Vec v) {
  const Vec nearest = nearest_even(v);
  return nearest + __builtin_convertvector(nearest > v, Vec);
}

JAXPAD_INLINE IntVec to_ints(Vec v) { return __builtin_convertvector(v, IntVec); }

// Each group of four lanes is loaded from its own address, which `address(group)` gives.
template <class Address>
JAXPAD_INLINE Vec load_fours(Address address) {
#ifdef __AVX2__
  const auto two = [&](int first) {
    return _mm256_loadu2_m128(address(first + 1), address(first));
  };
#endif
#if defined(__AVX512F__)
  return _mm512_maskz_insertf32x8(kAll, _mm512_maskz_broadcast_f32x8(kAll, two(0)), two(2), 1);
#elif defined(__AVX2__)
  return two(0);
#else
  return bits_at<Vec>(address(0));
#endif
}

JAXPAD_INLINE float sum_lanes(Vec v) {
  JAXPAD_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) v += permute(v, v, kLaneNumbers ^ half);
  return v[0];
}

// The bits of the absolute values. They are ordered as the floats are, with NaN above infinity.
JAXPAD_INLINE IntVec magnitude(Vec v) { return IntVec(v) & 0x7fffffff; }
constexpr std::int32_t kInfinity = 0x7f800000;

JAXPAD_INLINE IntVec larger(IntVec a, IntVec b) { return a > b ? a : b; }
JAXPAD_INLINE IntVec smaller(IntVec a, IntVec b) { return a < b ? a : b; }

// The largest of some magnitudes, in every lane.
JAXPAD_INLINE IntVec largest_lane(IntVec v) {
  JAXPAD_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2)
    v = larger(v, IntVec(permute(Vec(v), Vec(v), kLaneNumbers ^ half)));
  return v;
}

// Whether a comparison holds in any lane.
JAXPAD_INLINE bool any(IntVec holds) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(holds));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(holds));
#else
  return holds[0] | holds[1] | holds[2] | holds[3];
#endif
}

// Taps come in row-major order, so this keeps the last NaN, or else the first maximum.
struct Winner {
  Vec value, number;

  JAXPAD_INLINE void meet(Vec challenger, Vec its_number) {
    const Mask wins = greater_or_nan(challenger, value);
    value = select(wins, challenger, value);
    number = select(wins, its_number, number);
  }
};

// Whatever memory holds, a vector holds floats. Numbers of taps are exact up to 2^24.
template <class T>
JAXPAD_INLINE Vec load(const T* from, Int n = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    return load_bits<Vec>(from, n);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return Vec(widen(load_bits<HalfVec>(from, n)) << 16);
  } else if constexpr (std::is_same_v<T, std::uint8_t>) {
    return __builtin_convertvector(IntVec(widen(load_bits<ByteVec>(from, n))), Vec);
  } else {
    return __builtin_convertvector(load_bits<IntVec>(from, n), Vec);
  }
}

// For reads that move on through memory: it asks the cache for what comes later.
JAXPAD_INLINE void look_ahead(const void* from, Int bytes = 2048) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + bytes));
}

template <class T>
JAXPAD_INLINE Vec stream(const T* from, Int n = kLanes) {
  look_ahead(from);
  return load(from, n);
}

template <class T>
JAXPAD_INLINE void store(T* to, Vec v, Int n = kLanes) {
  if constexpr (std::is_same_v<T, float>) {
    store_bits(to, v, n);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // To the nearest, or to even. A NaN here came from bfloat16, so its low bits cannot carry.
    const BitVec bits = BitVec(v), rounded = bits + 0x7fff + ((bits >> 16) & 1);
    store_bits(to, __builtin_convertvector(rounded >> 16, HalfVec), n);
  } else if constexpr (std::is_same_v<T, std::uint8_t>) {
    store_bits(to, to_bytes(to_ints(v)), n);
  } else {
    store_bits(to, __builtin_convertvector(v, IntVec), n);
  }
}

JAXPAD_INLINE float to_float(float value) { return value; }
JAXPAD_INLINE float to_float(BFloat16 value) {
  const std::uint32_t bits = std::uint32_t{value.bits} << 16;
  return bits_at<float>(&bits);
}

// Calls `body(i, lanes)` for each vector of `n` elements. Only the last can be short.
template <class Body>
JAXPAD_INLINE void for_vectors(Int n, Body body) {
  Int i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, std::min(n - i, kLanes - 1));
}

// Calls `body(count, i, lanes)`, where the constant `count` is 4 for as long as four vectors fit.
template <class Body>
JAXPAD_INLINE void for_vector_groups(Int n, Body body) {
  Int i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) body(std::integral_constant<Int, 4>(), i, kLanes);
  for (; i < n; i += kLanes) body(std::integral_constant<Int, 1>(), i, n - i);
}

// A loop that is always unrolled, so that the arrays which it indexes can stay in registers.
template <int kCount, class Body>
JAXPAD_INLINE void each_of(Body body) {
  JAXPAD_UNROLL
  for (int i = 0; i < kCount; ++i) body(i);
}

// Calls `body` with `count`, from 1 to `kMost`, as a constant.
template <int kMost, class Body>
JAXPAD_INLINE void with_constant(Int count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>());
}

template <class To, class From>
JAXPAD_INLINE void copy(To* to, const From* from, Int n) {
  if constexpr (std::is_same_v<To, From>) {
    using V = std::conditional_t<sizeof(To) == 4, Vec, HalfVec>;
    for_vectors(
        n, [&](Int i, Int m) JAXPAD_ALWAYS { store_bits(to + i, load_bits<V>(from + i, m), m); });
  } else {
    for_vectors(n, [&](Int i, Int m) JAXPAD_ALWAYS { store(to + i, load(from + i, m), m); });
  }
}

template <class T>
JAXPAD_INLINE void clear(T* to, Int n) {
  if (n > 8 * kLanes) return void(std::memset(to, 0, n * sizeof(T)));
  for_vectors(n, [&](Int i, Int m) JAXPAD_ALWAYS { store(to + i, Vec{}, m); });
}

// Aligned working memory, which only grows. What it holds is lost when it does.
class Scratch {
 public:
  template <class T = float>
  T* get(Int n) {
    const Int vectors = ceil_div(n * sizeof(T), sizeof(Vec));
    if (vectors > size_) {
      data_.reset();
      size_ = 0;  // It must be true of `data_` even if `new` throws.
      data_.reset(new Vec[vectors]);
      size_ = vectors;
    }
    return reinterpret_cast<T*>(data_.get());
  }

  Int bytes() const { return size_ * sizeof(Vec); }

 private:
  std::unique_ptr<Vec[]> data_;
  Int size_ = 0;
};

}  // namespace jaxpad
