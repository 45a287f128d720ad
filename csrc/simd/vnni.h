// AVX-512 with VNNI: Intel Cascade Lake, Ice Lake and Tiger Lake.
#pragma once

#include "simd/x86_512.h"

namespace {

constexpr int kInt8Offset = 128;  // the instruction takes weights unsigned

FORETELL_INLINE Ints dot_unsigned(Ints sums, Words weights, Words inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

FORETELL_INLINE Ints dot_int8(Ints sums, Words weights, Words inputs) {
  return dot_unsigned(sums, weights ^ 0x80808080u, inputs);
}

}  // namespace
