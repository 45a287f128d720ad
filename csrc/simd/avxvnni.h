// AVX2 with AVX-VNNI: Intel's Core processors from Alder Lake on.
#pragma once

#include "simd/x86_256.h"

namespace {

constexpr int kInt8Offset = 128;  // the instruction takes weights unsigned

FORETELL_INLINE Ints dot_unsigned(Ints sums, Words weights, Words inputs) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
}

FORETELL_INLINE Ints dot_int8(Ints sums, Words weights, Words inputs) {
  return dot_unsigned(sums, weights ^ 0x80808080u, inputs);
}

}  // namespace
