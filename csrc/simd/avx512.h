// AVX-512 with bf16, VNNI and VBMI: AMD Zen 4, Intel Sapphire Rapids and later.
#pragma once

#include <immintrin.h>

#define FORETELL_LANES 16
#define FORETELL_DOTS_BF16
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 24;     // of 32 registers; the rest hold weights and inputs
constexpr int kPrefetchBytes = 8192;  // covers memory's latency at one core's bandwidth
constexpr int kInt8Offset = 128;      // the instruction takes weights unsigned
constexpr __mmask16 kEveryLane = 0xffff;

FORETELL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

FORETELL_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

FORETELL_INLINE Floats from_f16(Shorts halves) {
  return _mm512_maskz_cvtph_ps(kEveryLane, __m256i(halves));
}

FORETELL_INLINE Shorts to_f16(Floats values) {
  return Shorts(_mm512_maskz_cvtps_ph(kEveryLane, values, _MM_FROUND_TO_NEAREST_INT));
}

FORETELL_INLINE Floats dot_bf16(Floats sums, Words weights, Words inputs) {
  return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
}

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

FORETELL_INLINE Ints dot_nibbles(Ints sums, Words weights, Words inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

FORETELL_INLINE Ints dot_int8(Ints sums, Words weights, Words inputs) {
  return dot_nibbles(sums, weights ^ 0x80808080u, inputs);
}

}  // namespace
