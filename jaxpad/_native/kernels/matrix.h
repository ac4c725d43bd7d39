// Copying a matrix, turned and converted if need be.
#pragma once

#include "simd.h"

namespace jaxpad {

struct Matrix {
  void* data;
  Int row_pitch, column_pitch;
  Type type = Type::kFloat32;

  // The matrix that starts so many elements further on.
  Matrix shifted(Int offset) const {
    const Int bytes = type == Type::kFloat32 ? 4 : type == Type::kUInt8 ? 1 : 2;
    return {static_cast<char*>(data) + offset * bytes, row_pitch, column_pitch, type};
  }
};

inline Matrix matrix_in(const Array& array, Int offset, Int row_pitch, Int column_pitch) {
  return Matrix{array.data, row_pitch, column_pitch, array.type}.shifted(offset);
}

// One of the two holds floats, and only `from` may hold bytes. It is fast if each has a pitch of 1.
void copy_matrix(const Matrix& to, const Matrix& from, Int rows, Int columns);

// Copies rows that lie too far apart for the CPU to foresee them, and asks the cache for as many
// rows again. Each load brings one request with it, which is faster than a burst of them.
void fetch_rows(float* to, Int to_pitch, const Matrix& from, Int rows, Int columns);

// Lines of pixels. Each line is a matrix, with a row for a pixel and a column for a channel.
struct Sheet {
  Matrix line;
  Int line_pitch;
};

struct SheetSize {
  Int lines, pixels, channels;
};

void copy_sheet(const Sheet& to, const Sheet& from, SheetSize);
void clear_sheet(const Sheet&, SheetSize);

}  // namespace jaxpad
