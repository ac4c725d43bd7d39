// Copying a matrix, turned and converted if need be.
#pragma once

#include "simd.h"

namespace jaxpad {

struct Matrix {
  void* data;
  Int row_pitch, column_pitch;
  Type type = Type::kFloat32;
};

// The matrix that starts `offset` elements into an array.
inline Matrix matrix_in(const Array& array, Int offset, Int row_pitch, Int column_pitch) {
  const Int bytes = array.type == Type::kFloat32 ? 4 : 2;
  return {array.as<char>() + offset * bytes, row_pitch, column_pitch, array.type};
}

// At most one of the two holds bfloat16. It is fast if each has a pitch of 1.
void copy_matrix(const Matrix& to, const Matrix& from, Int rows, Int columns);

}  // namespace jaxpad
