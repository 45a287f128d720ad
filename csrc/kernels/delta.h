// The gated delta rule, and Mamba-2's. Prompts, trees and plain decoding all take this one step,
// token by token: a chunked scan would sum in another order.
#pragma once

#include "kernels/arithmetic.h"

namespace {

template <int Vectors>
FORETELL_INLINE void delta_columns(const DeltaStep& step, int column) {
  const float* from = step.from + column;
  Floats change[Vectors] = {}, out[Vectors] = {};
  for (int k = 0; step.erases && k < step.keys; ++k) {
    FORETELL_EACH(v, Vectors) {
      Floats held = load<Floats>(from + k * step.width + v * kLanes);
      change[v] = multiply_add(held, splat(step.key[k]), change[v]);
    }
  }
  FORETELL_EACH(v, Vectors) {
    change[v] =
        (load<Floats>(step.value + column + v * kLanes) - change[v] * step.decay) * step.strength;
  }
  const float *keys = step.key, *queries = step.query, decay = step.decay;
  float* to = step.to + column;
  for (int k = 0, count = step.keys, width = step.width; k < count; ++k) {
    Floats key = splat(keys[k]), query = splat(queries[k]);
    FORETELL_EACH(v, Vectors) {
      Floats held =
          multiply_add(key, change[v], load<Floats>(from + k * width + v * kLanes) * decay);
      store(to + k * width + v * kLanes, held);
      out[v] = multiply_add(held, query, out[v]);
    }
  }
  FORETELL_EACH(v, Vectors) store(step.out + column + v * kLanes, out[v]);
}

void delta_step(const DeltaStep& step) {
  constexpr int kWide = kAccumulators > 16 ? 8 : 4;  // vectors, with two sums each
  int column = 0;
  for (; column + kWide * kLanes <= step.width; column += kWide * kLanes) {
    delta_columns<kWide>(step, column);
  }
  for (; column < step.width; column += kLanes) delta_columns<1>(step, column);
}

}  // namespace
