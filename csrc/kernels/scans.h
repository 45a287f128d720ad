// Scans over a whole vocabulary.
#pragma once

#include "kernels/arithmetic.h"
#include "noise.h"

namespace {

float sum_exp(const float* values, int count, float top, float scale, float floor) {
  constexpr int kRun = 1024;  // short runs in float, added in double, keep the error near 1e-7
  double sum = 0;
  for (int start = 0; start < count; start += kRun) {
    Floats sums = {};
    for (int i = start; i < least(count, start + kRun); i += kLanes) {
      Floats run = load_some(values + i, count - i, -kInfinity);
      sums += choose(run >= floor, exponential((run - top) * scale), Floats{});
    }
    sum += total(sums);
  }
  return float(sum);
}

int find_above(const float* values, int start, int count, float threshold) {
  while (start + kLanes <= count && !any(load<Floats>(values + start) > threshold)) start += kLanes;
  while (start < count && !(values[start] > threshold)) ++start;
  return start;
}

// The noise -ln(-ln u) is at most -ln(1 - u), which the exponent of 1 - u bounds without a log.
void bound_noisy(const float* logits, int count, float floor, float temperature, uint64_t key,
                 float* out) {
  Words tokens;
  for (int lane = 0; lane < kLanes; ++lane) tokens[lane] = lane;
  for (int i = 0; i < count; i += kLanes, tokens += uint32_t(kLanes)) {
    Floats complement = to_floats(Ints(~noise_bits(tokens, key) >> 1)) + 0.25f;  // (1 - u) * 2^31
    Floats halvings = to_floats(127 + 31 - (Ints(complement) >> 23));
    Floats bound = (halvings * 0.6932f + 0.01f) * temperature;
    Floats run = load_some(logits + i, count - i);
    store_some(out + i, count - i, choose(run >= floor, run + bound, splat(-kInfinity)));
  }
}

}  // namespace
