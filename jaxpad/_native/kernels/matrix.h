// Copying a matrix, turned if need be.
#pragma once

#include "simd.h"

namespace jaxpad {

// Each round interleaves the first half of the vectors with the second.
JAXPAD_INLINE void transpose(Vec (&square)[kLanes]) {
  IntVec low, high;
  JAXPAD_UNROLL for (int i = 0; i < kLanes; ++i) low[i] = i / 2 + i % 2 * kLanes, high[i] = low[i] + kLanes / 2;
  JAXPAD_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec mixed[kLanes];
    JAXPAD_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = permute(square[i], square[i + kLanes / 2], low);
      mixed[2 * i + 1] = permute(square[i], square[i + kLanes / 2], high);
    }
    JAXPAD_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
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
      transpose(square);
      JAXPAD_UNROLL for (int j = 0; j < kLanes; ++j) {
        if (j < width) store(to + (column + j) * to_pitch + row, square[j], height);
      }
    });
  });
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
