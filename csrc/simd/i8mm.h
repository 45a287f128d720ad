// NEON with the bf16 and int8 matrix extensions: Graviton 3, Grace, Cortex-A710 and later.
#pragma once

#define FORETELL_DOTS_BF16
#define FORETELL_DOTS_TWO_ROWS
#include "simd/neon.h"

namespace {

FORETELL_INLINE Floats dot_bf16(Floats sums, Words weights, Words inputs) {
  return Floats(vbfdotq_f32(float32x4_t(sums), vreinterpretq_bf16_u32(uint32x4_t(weights)),
                            vreinterpretq_bf16_u32(uint32x4_t(inputs))));
}

// Adds eight products for each of four outputs and two rows, in two instructions. `low` and `high`
// are the weights of four inputs each. Until `untangle`, a sum holds two outputs of both rows.
FORETELL_INLINE void dot_two_rows(Ints& first, Ints& second, Words low, Words high,
                                  const int8_t* row, const int8_t* next_row) {
  int8x16_t inputs = vcombine_s8(vld1_s8(row), vld1_s8(next_row));
  uint32x4_t a = uint32x4_t(low), b = uint32x4_t(high);
  first = Ints(vmmlaq_s32(int32x4_t(first), inputs, int8x16_t(vzip1q_u32(a, b))));
  second = Ints(vmmlaq_s32(int32x4_t(second), inputs, int8x16_t(vzip2q_u32(a, b))));
}

// Between that order and a row in each vector. It is its own inverse.
FORETELL_INLINE void untangle(Ints& first, Ints& second) {
  int64x2_t a = int64x2_t(first), b = int64x2_t(second);
  first = Ints(vzip1q_s64(a, b)), second = Ints(vzip2q_s64(a, b));
}

}  // namespace
