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

// Every result of a tile is rounded as the tile's largest points are. A pixel is in doubt if it is
// not finite, or if it is so small beside those points that their rounding would show in it.
struct Scrutiny {
  // What some column of a pixel must reach, as a share of the largest point.
  float least_pixel;
  // A weight below this share of its own largest point may be nothing but rounding, and becomes 0.
  float rounding;
  // It is given the number of each pixel in doubt, counted through all the tiles.
  std::vector<Int>& doubts;
};

// The weights' gradient has one more point, the energy: the sum of the squares of a tile's pixels.
struct Transforms {
  void (*from_inputs)(const Squares&);   // V^-T
  void (*from_weights)(const Squares&);  // V
  void (*from_inputs_with_energy)(const Squares&);
  void (*from_outputs_with_energy)(const Squares&);     // V
  void (*to_weights)(const Squares&, const Scrutiny&);  // V^T
  void (*to_outputs)(const Squares&, const Scrutiny&);  // V^T
};

// The height's form is the width's, or (1, 1).
Transforms transforms_for(Form height, Form width);

}  // namespace jaxpad
