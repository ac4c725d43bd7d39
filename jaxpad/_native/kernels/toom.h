// The transforms of Winograd's convolution (Toom and Cook's, transposed).
//
// A product of polynomials can be had from their values at enough points. With V the matrix that
// evaluates a polynomial at them, m outputs of r taps need only m + r - 1 products:
//     outputs = V^T ((V weights) * (V^-T inputs)),
// and the weights' gradient is the same with the outputs and the weights exchanged.
#pragma once

#include "kernels.h"

namespace jaxpad {

// Tiles of pixels or of taps, and their points. Each of those is `width` floats, in whole vectors.
struct Squares {
  float* pixels;
  List<Int> corners;
  Int row_pitch, column_pitch;
  float* points;  // Point p of tile t is at points[p * point_pitch + t * width].
  Int point_pitch;
  Int width;
  const float* bias = nullptr;  // It is added to outputs.
};

// Those that leave the points return whether their results are finite.
struct Transforms {
  void (*from_inputs)(const Squares&);   // V^-T
  void (*from_weights)(const Squares&);  // V
  void (*from_outputs)(const Squares&);  // V
  bool (*to_weights)(const Squares&);    // V^T
  bool (*to_outputs)(const Squares&);    // V^T
};

// The height's form is the width's, or (1, 1).
Transforms transforms_for(Form height, Form width);

}  // namespace jaxpad
