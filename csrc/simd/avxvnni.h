// AVX2 with AVX-VNNI: Intel's Core processors from Alder Lake on.
#pragma once

#include "simd/x86_256.h"

namespace {

constexpr int kInt8Offset = 128;  // the instruction takes weights unsigned

FORETELL_INLINE Ints dot_bytes(Ints sums, Words weights, Words inputs) {
  return settled(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
}

FORETELL_INLINE Ints dot_shorts(Ints sums, Words first, Words second) {
  return settled(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(first), __m256i(second)));
}

}  // namespace
