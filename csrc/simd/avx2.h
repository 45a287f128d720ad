// AVX2 with FMA and F16C: Intel Haswell, AMD Zen and later.
#pragma once

#include <immintrin.h>

#define FORETELL_LANES 8
#define FORETELL_DOTS_PAIRS
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 12;     // of 16 registers; the rest hold weights and inputs
constexpr int kPrefetchBytes = 1024;  // on Zen 3, further ahead is slower
constexpr int kTwoStreamRows = 4;     // on Zen 3, two streams are up to 9% faster for so few rows

FORETELL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

FORETELL_INLINE bool any(Ints mask) { return _mm256_movemask_epi8(__m256i(mask)); }
FORETELL_INLINE Floats from_f16(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }

FORETELL_INLINE Shorts to_f16(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// The first or second pair of each word's bytes, as 16-bit values times 256.
FORETELL_INLINE Words widen_bytes(Words bytes, int pair) {
  constexpr uint32_t kFirst = 0x01800080, kNext = 0x04000400;  // the index 0x80 gives a zero
  Words order = Words{0, 1, 2, 3, 0, 1, 2, 3} * kNext + (kFirst + pair * kNext / 2);
  return Words(_mm256_shuffle_epi8(__m256i(bytes), __m256i(order)));
}

// Keeps a sum in its register. The compiler would otherwise reorder a chain of them, and spill.
FORETELL_INLINE Ints settled(__m256i sums) {
  asm("" : "+x"(sums));
  return Ints(sums);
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

FORETELL_INLINE Floats from_bytes(const void* from) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)))));
}

FORETELL_INLINE Words look_up_nibbles(const int8_t* table, Words indices) {
  __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(twice, __m256i(indices)));
}

}  // namespace
