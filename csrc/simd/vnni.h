// AVX-512 with VNNI: Intel Cascade Lake, Ice Lake and Tiger Lake.
#pragma once

#include <immintrin.h>

#define FORETELL_LANES 16
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 24;     // of 32 registers; the rest hold weights and inputs
constexpr int kPrefetchBytes = 8192;  // covers memory's latency at one core's bandwidth
constexpr int kTwoStreamRows = 0;
constexpr int kInt8Offset = 128;  // the instruction takes weights unsigned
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

FORETELL_INLINE Ints dot_unsigned(Ints sums, Words weights, Words inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

FORETELL_INLINE Ints dot_int8(Ints sums, Words weights, Words inputs) {
  return dot_unsigned(sums, weights ^ 0x80808080u, inputs);
}

FORETELL_INLINE Floats from_bytes(const void* from) {
  return to_floats(Ints(_mm512_maskz_cvtepi8_epi32(kEveryLane, load<__m128i>(from))));
}

FORETELL_INLINE Words look_up_nibbles(const int8_t* table, Words indices) {
  __m512i repeated = _mm512_maskz_broadcast_i32x4(kEveryLane, load<__m128i>(table));
  return Words(_mm512_shuffle_epi8(repeated, __m512i(indices)));
}

}  // namespace
