// What the sets with 512-bit vectors share: AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#define FORETELL_DOTS_SHORTS
#define FORETELL_LOOKS_UP_SHORTS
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

typedef uint16_t WideShorts __attribute__((vector_size(64)));

FORETELL_INLINE WideShorts shorts_from_bytes(const void* from) {
  return WideShorts(_mm512_cvtepu8_epi16(load<__m256i>(from)));
}

FORETELL_INLINE Words from_shorts(const void* from) {
  return Words(_mm512_maskz_cvtepu16_epi32(kEveryLane, load<__m256i>(from)));
}

// `Count` is a power of two, and the indices' higher bits are ignored.
template <int Count>
FORETELL_INLINE WideShorts look_up_shorts(const uint16_t* table, WideShorts indices) {
  if constexpr (Count == 64) {
    auto first = load<__m512i>(table), second = load<__m512i>(table + 32);
    return WideShorts(_mm512_permutex2var_epi16(first, __m512i(indices), second));
  } else {
    WideShorts early = look_up_shorts<Count / 2>(table, indices);
    WideShorts late = look_up_shorts<Count / 2>(table + Count / 2, indices);
    return (indices & uint16_t{Count / 2}) == 0 ? early : late;
  }
}

}  // namespace
