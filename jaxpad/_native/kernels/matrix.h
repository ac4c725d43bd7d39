// Copying a matrix, turned if need be.
#pragma once

#include "simd.h"

namespace jaxpad {

// `kCount` vectors as one sequence. Each round interleaves its halves, or undoes that; all the
// rounds together turn a matrix of `kLanes` rows into one of `kLanes` columns, or back.
template <int kCount, bool kUndo>
JAXPAD_INLINE void shuffle_rounds(Vec (&vectors)[kCount]) {
  constexpr int kHalf = kLanes / 2;
  JAXPAD_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec mixed[kCount];
    JAXPAD_UNROLL for (int v = 0; v < kCount; ++v) {
      // Two half vectors make each result.
      const int a = kUndo ? 2 * v : v, b = kUndo ? 2 * v + 1 : v + kCount;
      if constexpr (kUndo) {
        const IntVec is_high = kLaneNumbers / kHalf;
        const IntVec halves = (1 - is_high) * (a / kCount) + is_high * (b / kCount);
        mixed[v] = permute(vectors[a % kCount], vectors[b % kCount], 2 * kLaneNumbers + halves);
      } else {
        const IntVec odd = kLaneNumbers & 1,
                     starts = (1 - odd) * (a % 2 * kHalf) + odd * int(kLanes + b % 2 * kHalf);
        mixed[v] = permute(vectors[a / 2], vectors[b / 2], starts + (kLaneNumbers >> 1));
      }
    }
    JAXPAD_UNROLL for (int v = 0; v < kCount; ++v) vectors[v] = mixed[v];
  }
}

template <int kCount, bool kMerges>
void turn_narrow(float* to, const float* from, Int pitch, Int length) {
  for (Int i = 0; i < length; i += kLanes) {
    Vec vectors[kCount];
    JAXPAD_UNROLL for (int v = 0; v < kCount; ++v) vectors[v] =
        load(from + (kMerges ? v * pitch + i : i * kCount + v * kLanes));
    shuffle_rounds<kCount, kMerges>(vectors);
    JAXPAD_UNROLL for (int v = 0; v < kCount; ++v)
        store(to + (kMerges ? i * kCount + v * kLanes : v * pitch + i), vectors[v]);
  }
}

// to[j * to_pitch + i] = from[i * from_pitch + j], for i below `rows` and j below `columns`.
template <class To, class From>
void copy_turned(To* to, Int to_pitch, const From* from, Int from_pitch, Int rows, Int columns) {
  for_vectors(rows, [&](Int row, Int height) {
    for_vectors(columns, [&](Int column, Int width) {
      Vec square[kLanes];
      JAXPAD_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = i < height ? load(from + (row + i) * from_pitch + column, width) : Vec{};
      }
      shuffle_rounds<kLanes, false>(square);
      JAXPAD_UNROLL for (int j = 0; j < kLanes; ++j) {
        if (j < width) store(to + (column + j) * to_pitch + row, square[j], height);
      }
    });
  });
}

// Between `count` planes and the one array that interleaves them. `length` is whole vectors.
template <bool kMerges>
void interleave(float* to, const float* from, Int count, Int pitch, Int length) {
  if (count <= kLanes / 2) {
    with_constant<kLanes / 2>(count,
                              [&](auto n) { turn_narrow<n, kMerges>(to, from, pitch, length); });
  } else {
    kMerges ? copy_turned(to, count, from, pitch, count, length)
            : copy_turned(to, pitch, from, count, length, count);
  }
}

// Each matrix has the pitch of its rows and of its columns. One of the two is 1.
template <class To, class From>
void copy_matrix(To* to, Int to_rows, Int to_columns, const From* from, Int from_rows,
                 Int from_columns, Int rows, Int columns) {
  if (from_columns != 1) return copy_turned(to, to_rows, from, from_columns, columns, rows);
  if (to_columns != 1) return copy_turned(to, to_columns, from, from_rows, rows, columns);
  for (Int row = 0; row < rows; ++row) copy(to + row * to_rows, from + row * from_rows, columns);
}

}  // namespace jaxpad
