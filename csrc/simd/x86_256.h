// What the sets with 256-bit vectors share: AVX2, FMA and F16C.
#pragma once

#include <immintrin.h>

#define FORETELL_DOTS_SHORTS
#define FORETELL_LANES 8
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 12;  // of 16 registers; the rest hold weights and inputs

FORETELL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

// Keeps a sum in its register, and in its turn. The compiler would otherwise reorder, and spill.
FORETELL_INLINE Ints settled(__m256i sums) {
  asm volatile("" : "+x"(sums));
  return Ints(sums);
}

FORETELL_INLINE bool any(Ints mask) { return _mm256_movemask_epi8(__m256i(mask)); }
FORETELL_INLINE Floats from_f16(Shorts halves) { return _mm256_cvtph_ps(__m128i(halves)); }

FORETELL_INLINE Shorts to_f16(Floats values) {
  return Shorts(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

FORETELL_INLINE Ints from_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}

FORETELL_INLINE Words look_up_nibbles(const int8_t* table, Words indices) {
  __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(twice, __m256i(indices)));
}

}  // namespace
