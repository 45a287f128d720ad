// AVX2 with FMA and F16C: Intel Haswell, AMD Zen and later.
#pragma once

#define FORETELL_DOTS_PAIRS
#define FORETELL_PANEL_STREAMS
#include "simd/x86_256.h"

namespace {

// The first or second pair of each word's bytes, as 16-bit values times 256.
FORETELL_INLINE Words widen_bytes(Words bytes, int pair) {
  constexpr uint32_t kFirst = 0x01800080, kNext = 0x04000400;  // the index 0x80 gives a zero
  Words order = Words{0, 1, 2, 3, 0, 1, 2, 3} * kNext + (kFirst + pair * kNext / 2);
  return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(order)));
}

// Adds the products of each word's two halves.
FORETELL_INLINE __m256i multiply_shorts(Words first, Words second) {
  return _mm256_madd_epi16(__m256i(first), __m256i(second));
}

FORETELL_INLINE Ints dot_shorts(Ints sums, Words weights, Words inputs) {
  return settled(_mm256_add_epi32(__m256i(sums), multiply_shorts(weights, inputs)));
}

// Unsigned weights and signed inputs, into 16-bit sums.
FORETELL_INLINE Ints dot_byte_pairs(Ints sums, Words weights, Words inputs) {
  __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
  return settled(_mm256_add_epi16(__m256i(sums), pairs));
}

}  // namespace
