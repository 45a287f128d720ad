// AVX-512 without VNNI: Intel's Skylake servers. Its dot products are those of avx2.h, but wider.
#pragma once

#define FORETELL_DOTS_PAIRS
#include "simd/x86_512.h"

namespace {

FORETELL_INLINE Words widen_bytes(Words bytes, int pair) {
  constexpr uint32_t kFirst = 0x01800080, kNext = 0x04000400;  // the index 0x80 gives a zero
  Words order = Words{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * kNext;
  return Words(_mm512_shuffle_epi8(__m512i(bytes), __m512i(order + (kFirst + pair * kNext / 2))));
}

FORETELL_INLINE __m512i multiply_shorts(Words first, Words second) {
  return _mm512_madd_epi16(__m512i(first), __m512i(second));
}

FORETELL_INLINE Ints dot_shorts(Ints sums, Words weights, Words inputs) {
  return settled(_mm512_add_epi32(__m512i(sums), multiply_shorts(weights, inputs)));
}

FORETELL_INLINE Ints dot_byte_pairs(Ints sums, Words weights, Words inputs) {
  __m512i pairs = _mm512_maddubs_epi16(__m512i(weights), __m512i(inputs));
  return settled(_mm512_add_epi16(__m512i(sums), pairs));
}

}  // namespace
