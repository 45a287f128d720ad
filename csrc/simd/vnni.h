// AVX-512 with VNNI: Intel Cascade Lake, Ice Lake and Tiger Lake.
#pragma once

#include "simd/x86_512.h"

namespace {

constexpr int kInt8Offset = 128;  // the instruction takes weights unsigned

FORETELL_INLINE Ints dot_bytes(Ints sums, Words weights, Words inputs) {
  return settled(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

#ifndef FORETELL_EMULATED
#define FORETELL_DOTS_FROM_MEMORY
// The instruction broadcasts the word of inputs itself, a form that compilers do not choose.
FORETELL_INLINE Ints dot_bytes_at(Ints sums, Words weights, const int8_t* inputs) {
  asm volatile("vpdpbusd %2%{1to16%}, %1, %0"
               : "+v"(sums)
               : "v"(weights), "m"(*reinterpret_cast<const int8_t (*)[4]>(inputs)));
  return sums;
}
#endif

FORETELL_INLINE Ints dot_shorts(Ints sums, Words first, Words second) {
  return settled(_mm512_dpwssd_epi32(__m512i(sums), __m512i(first), __m512i(second)));
}

}  // namespace
