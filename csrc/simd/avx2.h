// AVX2 with FMA and F16C: Intel Haswell, AMD Zen and later.
#pragma once

#include <immintrin.h>

#define FORETELL_LANES 8
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 12;  // of 16 registers; the rest hold weights and inputs
constexpr int kInt8Offset = 0;

FORETELL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

FORETELL_INLINE bool any(Ints mask) { return _mm256_movemask_epi8(__m256i(mask)); }
FORETELL_INLINE Floats from_f16(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }

FORETELL_INLINE Shorts to_f16(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

FORETELL_INLINE Ints dot_nibbles(Ints sums, Words weights, Words inputs) {
  __m256i pairs = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
  return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

// The inputs take the weights' signs: with an offset instead, a pair would overflow 16 bits.
FORETELL_INLINE Ints dot_int8(Ints sums, Words weights, Words inputs) {
  return dot_nibbles(sums, Words(_mm256_abs_epi8(__m256i(weights))),
                     Words(_mm256_sign_epi8(__m256i(inputs), __m256i(weights))));
}

}  // namespace
