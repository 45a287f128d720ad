// The steps of a layer that work on one row at a time.
#pragma once

#include "kernels/arithmetic.h"

namespace {

void normalize(const float* values, const float* weights, int count, float epsilon, float* out) {
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) {
    Floats run = load_some(values + i, count - i);
    squares = multiply_add(run, run, squares);
  }
  float scale = 1 / __builtin_sqrtf(total(squares) / count + epsilon);
  for (int i = 0; i < count; ++i) out[i] = values[i] * scale * weights[i];
}

void swiglu(const float* gate, const float* up, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    Floats run = load_some(gate + i, count - i);
    store_some(out + i, count - i, run / (1.0f + exponential(-run)) * load_some(up + i, count - i));
  }
}

void rotate(float* values, const float* cos, const float* sin, int half) {
  for (int i = 0; i < half; ++i) {
    float first = values[i], second = values[half + i];
    values[i] = first * cos[i] - second * sin[i];
    values[half + i] = second * cos[i] + first * sin[i];
  }
}

}  // namespace
