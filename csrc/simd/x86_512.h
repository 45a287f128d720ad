// What the sets with 512-bit vectors share: AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#define FORETELL_DOTS_SHORTS
#define FORETELL_LANES 16
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 24;  // of 32 registers; the rest hold weights and inputs
constexpr __mmask16 kEveryLane = 0xffff;

FORETELL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

// Keeps a sum in its register, and in its turn. The compiler would otherwise reorder, and spill.
FORETELL_INLINE Ints settled(__m512i sums) {
  asm volatile("" : "+v"(sums));
  return Ints(sums);
}

FORETELL_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

FORETELL_INLINE Floats from_f16(Shorts halves) {
  return _mm512_maskz_cvtph_ps(kEveryLane, __m256i(halves));
}

FORETELL_INLINE Shorts to_f16(Floats values) {
  return Shorts(_mm512_maskz_cvtps_ph(kEveryLane, values, _MM_FROUND_TO_NEAREST_INT));
}

FORETELL_INLINE Ints from_bytes(const void* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(kEveryLane, load<__m128i>(from)));
}

FORETELL_INLINE Words look_up_nibbles(const int8_t* table, Words indices) {
  __m512i repeated = _mm512_maskz_broadcast_i32x4(kEveryLane, load<__m128i>(table));
  return Words(_mm512_shuffle_epi8(repeated, __m512i(indices)));
}

}  // namespace
