// The steps of a layer that work on one row at a time.
#pragma once

#include "kernels/arithmetic.h"

namespace {

// Calls `function(values, index)` on a vector at a time, and stores what it returns.
template <class Function>
FORETELL_INLINE void transform(const float* values, int count, float* out, Function function) {
  for (int i = 0; i < count; i += kLanes) {
    store_some(out + i, count - i, function(load_some(values + i, count - i), i));
  }
}

void normalize(const float* values, const float* weights, const float* bias, int count,
               float epsilon, float* out) {
  if (bias) {
    Floats sums = {};
    for (int i = 0; i < count; i += kLanes) sums += load_some(values + i, count - i);
    float mean = total(sums) / count;
    for (int i = 0; i < count; ++i) out[i] = values[i] - mean;
    values = out;
  }
  Floats squares = {};
  for (int i = 0; i < count; i += kLanes) {
    Floats run = load_some(values + i, count - i);
    squares = multiply_add(run, run, squares);
  }
  float scale = 1 / __builtin_sqrtf(total(squares) / count + epsilon);
  for (int i = 0; i < count; ++i) out[i] = values[i] * scale * weights[i];
  for (int i = 0; bias && i < count; ++i) out[i] += bias[i];
}

FORETELL_INLINE Floats times_sigmoid(Floats values, Floats x) {
  return values / (1.0f + exponential(-x));
}

// The normal distribution function, by Abramowitz and Stegun's 7.1.26: good to about 1e-7.
FORETELL_INLINE Floats normal_cdf(Floats x) {
  Floats z = magnitude(x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z), series = {};
  constexpr float kTerms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                              0.254829592f};
  FORETELL_UNROLL for (float term : kTerms) series = (series + term) * t;
  Floats tail = 0.5f * series * exponential(-z * z);
  return choose(x < 0.0f, tail, 1.0f - tail);
}

FORETELL_INLINE Floats clamped_swiglu(Floats gate, Floats factor) {
  constexpr float kLimit = 7, kGain = 1.702f;
  gate = choose(gate > kLimit, splat(kLimit), gate);
  return times_sigmoid(gate, kGain * gate) * (clamp(factor, -kLimit, kLimit) + 1.0f);
}

void activate(Activation activation, const float* values, const float* factors, int count,
              float* out) {
  auto apply = [&](auto function) {
    transform(values, count, out, [&](Floats x, int i) {
      return factors ? function(x) * load_some(factors + i, count - i) : function(x);
    });
  };
  switch (activation) {
    case Activation::silu: return apply([](Floats x) { return times_sigmoid(x, x); });
    case Activation::sigmoid: return apply([](Floats x) { return times_sigmoid(splat(1), x); });
    case Activation::relu2: return apply([](Floats x) { return x * larger(x, Floats{}); });
    case Activation::clamped_swiglu:
      return transform(values, count, out, [&](Floats x, int i) {
        return clamped_swiglu(x, factors ? load_some(factors + i, count - i) : Floats{});
      });
    case Activation::gelu: return apply([](Floats x) { return x * normal_cdf(x); });
    case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
      return apply(
          [](Floats x) { return times_sigmoid(x, 1.59576912f * x * (1.0f + 0.044715f * x * x)); });
  }
}

void scale(float* values, int count, float factor, float cap) {
  if (!cap) return transform(values, count, values, [&](Floats x, int) { return x * factor; });
  transform(values, count, values, [&](Floats x, int) {
    Floats grown = exponential(x * (2 * factor / cap));
    return (grown - 1.0f) / (grown + 1.0f) * cap;
  });
}

void add(const float* values, int count, float factor, float* out) {
  for (int i = 0; i < count; ++i) out[i] += values[i] * factor;
}

void add_products(const float* values, const float* factors, int count, float* out) {
  for (int i = 0; i < count; ++i) out[i] += values[i] * factors[i];
}

void rotate(float* values, const float* cos, const float* sin, int half) {
  for (int i = 0; i < half; ++i) {
    float first = values[i], second = values[half + i];
    values[i] = first * cos[i] - second * sin[i];
    values[half + i] = second * cos[i] + first * sin[i];
  }
}

}  // namespace
