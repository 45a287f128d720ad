// What the sets with 256-bit vectors share: AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define FORETELL_LANES 8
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

FORETELL_INLINE Floats from_bytes(const void* from) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)))));
}

FORETELL_INLINE Words look_up_nibbles(const int8_t* table, Words indices) {
  __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(twice, __m256i(indices)));
}

}  // namespace
