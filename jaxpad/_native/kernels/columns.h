// Narrow tables, whose rows lie in memory and whose columns are vectors.
#pragma once

#include "simd.h"

namespace jaxpad {

// Each lane takes the element at its index, from up to four vectors laid end to end.
template <int kCount>
JAXPAD_INLINE Vec pick_lanes(const Vec (&vectors)[kCount], IntVec index) {
  const IntVec within = index & int(2 * kLanes - 1);
  if constexpr (kCount == 1) return vectors[0];
  const Vec low = permute(vectors[0], vectors[1 % kCount], within);
  if constexpr (kCount == 2) return low;
  return index == within ? low : permute(vectors[2 % kCount], vectors[kCount - 1], within);
}

// The table has `n` rows.
template <int kCount>
JAXPAD_INLINE void load_columns(const float* from, Int n, Vec (&columns)[kCount]) {
  Vec parts[kCount];
  JAXPAD_UNROLL
  for (int i = 0; i < kCount; ++i)
    parts[i] = n * kCount > i * kLanes ? load(from + i * kLanes, n * kCount - i * kLanes) : Vec{};
  JAXPAD_UNROLL
  for (int i = 0; i < kCount; ++i) columns[i] = pick_lanes(parts, kLaneNumbers * kCount + i);
}

template <int kCount>
JAXPAD_INLINE void store_columns(float* to, Int n, const Vec (&columns)[kCount]) {
  JAXPAD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const IntVec place = kLaneNumbers + int(i * kLanes);
    const Vec part = pick_lanes(columns, place % kCount * int(kLanes) + place / kCount);
    if (n * kCount > i * kLanes) store(to + i * kLanes, part, n * kCount - i * kLanes);
  }
}

// Lane by lane. The instructions for this are no faster, on most CPUs.
JAXPAD_INLINE Vec gather(const float* from, const std::int32_t* offsets) {
  Vec v{};
  JAXPAD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = from[offsets[lane]];
  return v;
}

// Takes turns between the first halves, or the second ones, of each four lanes of two vectors.
template <int kHalf, int... kLane>
JAXPAD_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return Vec{(kLane % 2 ? b : a)[kLane / 4 * 4 + 2 * kHalf + kLane % 4 / 2]...};
}

// The rows that start at `offsets`, in a table of so many `rows`.
template <int kCount>
JAXPAD_INLINE void gather_columns(const float* table, const std::int32_t* offsets, Int rows,
                                  Vec (&columns)[kCount]) {
  asm("" : "+r"(offsets));  // Loading an offset is faster than taking it out of a register.
  // Four floats are read from each row, unless that would pass the table's end.
  if (kCount == 1 || any(bits_at<IntVec>(offsets) > int(rows * kCount - 4))) {
    for (int c = 0; c < kCount; ++c) columns[c] = gather(table + c, offsets);
    return;
  }
  Vec fours[4];
  JAXPAD_UNROLL
  for (int i = 0; i < 4; ++i)
    fours[i] = load_fours([&](int group) { return table + offsets[4 * group + i]; });
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  JAXPAD_UNROLL
  for (int round = 0; round < 2; ++round) {  // This transposes them.
    const Vec a = fours[0], b = fours[1], c = fours[2], d = fours[3];
    fours[0] = interleave<0>(a, c, lanes);
    fours[1] = interleave<1>(a, c, lanes);
    fours[2] = interleave<0>(b, d, lanes);
    fours[3] = interleave<1>(b, d, lanes);
  }
  JAXPAD_UNROLL
  for (int c = 0; c < kCount; ++c) columns[c] = fours[c];
}

}  // namespace jaxpad
