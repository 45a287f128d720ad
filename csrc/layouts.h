// How the integer formats lie in a panel, on every instruction set.
//
//   weight = scale * level - minimum
//
// A block is a header and then up to eight groups. Each array in them has an entry for each output.
//
//   header  if the scales are nested: an f16 that multiplies the scales, and one for the minimums
//   group   the levels, as words of four inputs; the scales of each span; the minimums
//
// 8-bit levels are signed bytes. Narrower ones are unsigned, and have a nibble each: a byte holds
// input k in its low half and input k + 4 in its high half. Their other bits follow, packed alike.
#pragma once

#include "kernels.h"

namespace foretell {

struct Layout {
  int bits;
  int span;       // inputs that share a scale
  bool nested;    // scales and minimums are signed bytes rather than f16
  bool minimums;  // without them, levels count from the middle of their range
  bool table;     // a level is an index into kLevelTable
};

// IQ4's levels, which lie closer together near zero.
static constexpr int8_t kLevelTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                           1,    13,   25,  38,  53,  69,  89,  113};

// These have internal linkage, since the kernels of every instruction set compile them.

static constexpr bool is_integer(Format format) { return format >= Format::int8; }

static constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::int8: return {8, 32, false, false, false};  // holds Q8_0
    case Format::int4: return {4, 32, false, false, false};  // Q4_0
    case Format::int5: return {5, 32, false, false, false};  // Q5_0
    case Format::q5m: return {5, 32, false, true, false};    // Q5_1 and Q4_1
    case Format::q4k: return {4, 32, true, true, false};     // Q4_K
    case Format::q5k: return {5, 32, true, true, false};     // Q5_K
    case Format::q6k: return {6, 16, true, false, false};    // Q6_K
    case Format::iq4: return {4, 32, false, false, true};    // IQ4_NL
    default: return {4, 32, true, false, true};              // IQ4_XS
  }
}

// Whether floating-point weights can be packed in it.
static constexpr bool quantizes(Format format) {
  return format <= Format::int4 || (format >= Format::q4k && format <= Format::q6k);
}

// Where the 32-bit word of `column` lies in a group's `step`.
static constexpr int word_at(int step, int column) { return 4 * (step * kPanel + column); }

static constexpr int middle_level(Layout of) {
  return of.bits == 8 || of.table ? 0 : 1 << (of.bits - 1);
}
static constexpr int header_bytes(Layout of) { return of.nested * (1 + of.minimums) * 2 * kPanel; }

// Of a span's scale within a group. The minimum is where one more span's would be.
static constexpr int scale_at(Layout of, int span, int column) {
  return word_at(of.bits, 0) + (span * kPanel + column) * (of.nested ? 1 : 2);
}

static constexpr int group_bytes(Layout of) {
  return scale_at(of, kGroup / of.span + of.minimums, 0);
}

// A word holds one `quad` of inputs, from 4 * quad on. These say where its bits past the fourth
// lie.
static constexpr int high_step(Layout of, int quad) { return 4 + quad * (of.bits - 4) / 8; }
static constexpr int high_shift(Layout of, int quad) { return quad * (of.bits - 4) % 8; }

// Writes one group's levels from its eight quads. `Word` is 32 bits, or a vector of them.
template <class Word>
static inline void store_levels(Layout of, const Word* quads, int column, uint8_t* group) {
  Word steps[8] = {};
  for (int quad = 0; quad < 8; ++quad) {
    if (of.bits == 8) steps[quad] = quads[quad];
    else steps[quad / 2] |= (quads[quad] & 0x0f0f0f0fu) << (quad % 2 * 4);
    if (of.bits == 5 || of.bits == 6) {
      steps[high_step(of, quad)] |= (quads[quad] >> 4 & 0x03030303u) << high_shift(of, quad);
    }
  }
  for (int step = 0; step < of.bits; ++step) {
    __builtin_memcpy(group + word_at(step, column), &steps[step], sizeof(Word));
  }
}

}  // namespace foretell
