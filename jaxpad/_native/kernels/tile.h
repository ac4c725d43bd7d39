// The matrix product under all three convolutions: a tile of results that stays in registers.
//
// It works on words of 32 bits. A word is a float or, if `paired`, two bfloat16 terms of a sum.
#pragma once

#include "simd.h"

namespace jaxpad {

constexpr Int kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;

// Term k of segment s of row r is words[rows[r] + segments[s] + k * step].
struct Rows {
  const float* words;
  List<Int> rows, segments;
  Int length, step;
};

// Multiplies up to `kTileRows` rows by a panel that is `vectors` wide and has a line per term.
// The result has the panel's width, and is written or added.
void multiply(const Rows&, const float* panel, Int vectors, bool paired, bool add, float* result);

// Turns lines of floats that came from bfloat16 into half as many lines of pairs, in place.
void pair_lines(float* lines, Int count, Int width);

// The width of the panels that cover `columns` most evenly.
inline Int panel_width(Int columns) {
  const Int vectors = ceil_div(columns, kLanes);
  return ceil_div(vectors, ceil_div(vectors, kTileVectors)) * kLanes;
}

}  // namespace jaxpad
