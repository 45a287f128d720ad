// Arithmetic that the kernels share, over the current instruction set's vectors.
#pragma once

#include FORETELL_SIMD
#include "kernels.h"

#define FORETELL_EACH(index, count) FORETELL_UNROLL for (int index = 0; index < (count); ++index)

namespace {

using namespace foretell;

constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, left in the low bits

constexpr int least(int a, int b) { return a < b ? a : b; }
constexpr int most(int a, int b) { return a > b ? a : b; }
constexpr int parts(int count, int size) { return (count + size - 1) / size; }

FORETELL_INLINE Floats larger(Floats a, Floats b) { return choose(b > a, b, a); }
FORETELL_INLINE Floats magnitude(Floats values) { return Floats(Words(values) & 0x7fffffffu); }
FORETELL_INLINE Floats nearest(Floats values) { return values + kRounder - kRounder; }
FORETELL_INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }

FORETELL_INLINE Floats clamp(Floats values, float low, float high) {
  return choose(values > high, splat(high), choose(values > low, values, splat(low)));
}

FORETELL_INLINE Shorts saturate_f16(Floats values) { return to_f16(clamp(values, -65504, 65504)); }

// Rounds to nearest even; the result is in each word's low half.
FORETELL_INLINE Words to_bf16(Floats values) {
  Words bits = Words(values);
  return (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// Loads the first `count` lanes, if that is fewer than all, and fills the others.
FORETELL_INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load<Floats>(from);
  Floats values = splat(fill);
  for (int lane = 0; lane < count; ++lane) values[lane] = from[lane];
  return values;
}

FORETELL_INLINE void store_some(float* to, int count, Floats values) {
  if (count >= kLanes) return store(to, values);
  for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

// Combines the lanes in halves, as a tree.
template <class Vector, class Combine>
FORETELL_INLINE auto reduce(Vector vector, Combine combine) {
  decltype(+vector[0]) lanes[kLanes];
  store(lanes, vector);
  for (int half = kLanes / 2; half; half /= 2) {
    FORETELL_EACH(i, half) lanes[i] = combine(lanes[i], lanes[i + half]);
  }
  return lanes[0];
}

template <class Vector>
FORETELL_INLINE auto total(Vector vector) {
  return reduce(vector, [](auto a, auto b) { return a + b; });
}

FORETELL_INLINE float largest(Floats vector) {
  return reduce(vector, [](float a, float b) { return b > a ? b : a; });
}

// e^x to about 2e-7. Below -60 it is 0, which keeps slow subnormals out of later products.
FORETELL_INLINE Floats exponential(Floats x) {
  Floats bounded = choose(x > 80.0f, splat(80), x);
  Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
  Floats power = shifted - kRounder;
  Floats rest = multiply_add(power, splat(-0.693359375f), bounded);  // ln 2, in two parts
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats series = splat(1.0f / 720);
  FORETELL_UNROLL for (float term : kTaylor) series = multiply_add(series, rest, splat(term));
  return choose(x < -60.0f, Floats{}, series * Floats((Words(shifted) + 127u) << 23));
}

float maximum(const float* values, int count) {
  Floats top = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    top = larger(top, load_some(values + i, count - i, -kInfinity));
  }
  return largest(top);
}

// Asks for memory at an even pace while a kernel sweeps the same data `sweeps` times, so that the
// bus never idles behind the arithmetic.
struct Prefetcher {
  uintptr_t address;
  int pace;  // bytes asked for, for every 64 consumed

  Prefetcher(const void* base, size_t ahead, int sweeps)
      : address(uintptr_t(base) + ahead), pace(parts(64, sweeps)) {}

  template <int Bytes>
  FORETELL_INLINE void consumed() {
    FORETELL_UNROLL for (int line = 0; line < Bytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address));
      address += Bytes >= 64 ? pace : parts(pace * Bytes, 64);
    }
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with `count`, which is 1 to Most, as a compile-time constant.
template <int Most, class Body>
FORETELL_INLINE void with_constant(int count, Body body) {
  if (count == Most) return body(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

}  // namespace
