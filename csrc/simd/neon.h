// NEON with the dot-product extension: Apple silicon, Graviton 2, Cortex-A76 and later.
#pragma once

#include <arm_neon.h>

#define FORETELL_LANES 4
#include "simd/vectors.h"

namespace {

constexpr int kAccumulators = 24;  // of 32 registers; the rest hold weights and inputs
constexpr int kInt8Offset = 0;

FORETELL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

FORETELL_INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)); }
FORETELL_INLINE Floats from_f16(Shorts halves) { return Floats(vcvt_f32_f16(float16x4_t(halves))); }
FORETELL_INLINE Shorts to_f16(Floats values) { return Shorts(vcvt_f16_f32(float32x4_t(values))); }

FORETELL_INLINE Ints dot_bytes(Ints sums, Words weights, Words inputs) {
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
}

FORETELL_INLINE Ints from_bytes(const void* from) {
  int16x8_t shorts = vmovl_s8(vcreate_s8(load<uint32_t>(from)));
  return Ints(vmovl_s16(vget_low_s16(shorts)));
}

FORETELL_INLINE Words look_up_nibbles(const int8_t* table, Words indices) {
  return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(indices)));
}

}  // namespace
