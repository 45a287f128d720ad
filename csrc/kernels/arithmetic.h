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

FORETELL_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }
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

template <class Item, int Count>
struct VectorOf {
  typedef Item Type __attribute__((vector_size(Count * sizeof(Item))));
};

template <class Item>
using Four = typename VectorOf<Item, 4>::Type;

// Combines a vector's halves until four lanes are left.
template <class Vector, class Combine>
FORETELL_INLINE auto fold(Vector vector, Combine combine) {
  using Item = decltype(+vector[0]);
  if constexpr (sizeof vector == sizeof(Four<Item>)) {
    return vector;
  } else {
    typename VectorOf<Item, sizeof vector / sizeof(Item) / 2>::Type halves[2];
    store(halves, vector);
    return fold(combine(halves[0], halves[1]), combine);
  }
}

// Combines the lanes in halves, as a tree.
template <class Vector, class Combine>
FORETELL_INLINE auto reduce(Vector vector, Combine combine) {
  auto four = fold(vector, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

template <class Vector>
FORETELL_INLINE auto total(Vector vector) {
  return reduce(vector, [](auto a, auto b) { return a + b; });
}

FORETELL_INLINE float largest(Floats vector) {
  return reduce(vector, [](auto a, auto b) { return b > a ? b : a; });
}

// e^x to about 2e-7. Below -60 it is 0, which keeps slow subnormals out of later products.
FORETELL_INLINE Floats exponential(Floats x) {
  Floats bounded = 80.0f < x ? splat(80) : x;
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
  Floats top = splat(-kInfinity), other = top;  // two, so that neither waits for its last step
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    top = larger(top, load<Floats>(values + i));
    other = larger(other, load<Floats>(values + i + kLanes));
  }
  for (; i < count; i += kLanes) {
    top = larger(top, load_some(values + i, count - i, -kInfinity));
  }
  return largest(larger(top, other));
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with `count`, which is Least to Most, as a compile-time constant.
template <int Most, int Least = 1, class Body>
FORETELL_INLINE void with_constant(int count, Body body) {
  if (count == Most) return body(Constant<Most>{});
  if constexpr (Most > Least) with_constant<Most - 1, Least>(count, body);
}

}  // namespace
