// AVX-512 with bf16, VNNI, VBMI and GFNI: AMD Zen 4, Intel Sapphire Rapids and later.
#pragma once

#define FORETELL_DOTS_BF16
#define FORETELL_COMPACTS
#include "simd/vnni.h"

namespace {

FORETELL_INLINE Floats dot_bf16(Floats sums, Words weights, Words inputs) {
#if defined(__clang__) && !defined(FORETELL_EMULATED)
  asm("" : "+v"(weights), "+v"(inputs));  // Clang 16 crashes if it sees a broadcast become bf16
#endif
  return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
}

#ifndef FORETELL_EMULATED
#define FORETELL_HIGH_NIBBLES
// A shift and a mask in one instruction, as a matrix of bits.
FORETELL_INLINE Words high_nibbles(Words bytes) {
  __m512i matrix = _mm512_set1_epi64(0x1020408000000000);
  return Words(_mm512_gf2p8affine_epi64_epi8(__m512i(bytes), matrix, 0));
}
#endif

// Each byte of `indices` picks, by its low four bits, from a table that repeats every 16 bytes.
FORETELL_INLINE Words look_up(Words table, Words indices) {
  return Words(_mm512_maskz_permutexvar_epi8(~0ull, __m512i(indices), __m512i(table)));
}

// Joins low and high bytes into two vectors of 16-bit values, in the order that is quickest.
FORETELL_INLINE void interleave(Words lows, Words highs, Words& first, Words& second) {
  first = Words(_mm512_unpacklo_epi8(__m512i(lows), __m512i(highs)));
  second = Words(_mm512_unpackhi_epi8(__m512i(lows), __m512i(highs)));
}

FORETELL_INLINE void deinterleave(Words first, Words second, Words& lows, Words& highs) {
  auto low_bytes = [](Words a, Words b) {
    return Words(_mm512_packus_epi16(__m512i(a & 0x00ff00ffu), __m512i(b & 0x00ff00ffu)));
  };
  lows = low_bytes(first, second);
  highs = low_bytes(first >> 8, second >> 8);
}

}  // namespace
