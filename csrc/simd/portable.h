// Any processor: four lanes, lowered by the compiler to whatever the baseline offers.
#pragma once

#define FORETELL_LANES 4
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 8;
constexpr int kInt8Offset = 0;

FORETELL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
FORETELL_INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

// Finite values only. 2^112 is the difference between the two formats' exponent biases.
FORETELL_INLINE Floats from_f16(Shorts halves) {
  Words bits = __builtin_convertvector(halves, Words);
  return Floats((bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13) * 0x1p112f;
}

// Values within f16's range only. Adding 0.5 leaves a subnormal's rounded bits at the bottom.
FORETELL_INLINE Shorts to_f16(Floats values) {
  Words size = Words(values) & 0x7fffffffu;
  Words normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
  Words subnormal = Words(Floats(size) + 0.5f) - Words(splat(0.5f));
  Words bits = Words(choose(Floats(size) < 0x1p-14f, Floats(subnormal), Floats(normal)));
  return __builtin_convertvector(bits | (Words(values) >> 16 & 0x8000u), Shorts);
}

FORETELL_INLINE Ints dot_bytes(Ints sums, Words weights, Words inputs) {
  typedef int16_t Pairs __attribute__((vector_size(16)));
  Pairs even = (Pairs(weights) << 8 >> 8) * (Pairs(inputs) << 8 >> 8);
  Words pairs = Words(even + (Pairs(weights) >> 8) * (Pairs(inputs) >> 8));
  return sums + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
}

FORETELL_INLINE Ints from_bytes(const void* from) {
  return __builtin_convertvector(load<Chars>(from), Ints);
}

inline Words look_up_nibbles(const int8_t* table, Words indices) {
  int8_t bytes[sizeof indices];
  store(bytes, indices);
  for (int8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}

}  // namespace
