// The transforms of Winograd's convolution (Toom and Cook's, transposed), along one axis.
//
// A product of polynomials can be had from their values at enough points. With V the matrix that
// evaluates a polynomial at them, m outputs of r taps need only m + r - 1 products:
//     outputs = V^T ((V weights) * (V^-T inputs)),
// and the weights' gradient is the same with the outputs and the weights exchanged.
#pragma once

#include "simd.h"

namespace jaxpad {

constexpr Int kMostPoints = 7;

// `count` lines of points. Each point is `width` floats, which are whole vectors.
struct Pass {
  float* to;
  Int to_point, to_line;
  const float* from;
  Int from_point, from_line;
  Int count, width;
  const float* bias;  // `combine` adds this to its results. It may be null.
};

// Returns whether the results are finite. Only `combine` looks.
using Step = bool (*)(const Pass&);

struct Transform {
  Step step;
  Int inputs, outputs;
};

Transform evaluate(Int coefficients, Int points);  // V
Transform prepare(Int points);                     // V^-T
Transform combine(Int points, Int coefficients);   // V^T

}  // namespace jaxpad
