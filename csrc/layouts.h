// How the integer formats lie in a panel, on every instruction set.
//
//   weight = scale * level - minimum
//
// A block is a header and then up to eight groups. Each array in them has an entry for each output.
//
//   header  if the scales are nested: an f16 that multiplies the scales, and one for the minimums
//   group   the levels, as words of four inputs; the scales of each span; the minimums
//
// 8-bit levels are signed bytes. Narrower ones are unsigned. Their low four or two bits come first:
// a byte holds input k at its bottom, then input k + 4, and so on. Their other bits follow alike.
#pragma once

#include "kernels.h"

namespace foretell {

enum class Scales {
  f16,
  bytes,    // nested, as signed counts of the header's unit
  nibbles,  // nested too. A span's byte has its scale below its minimum
  e8m0,     // a byte that is only an exponent
  e4m3,     // a byte that is an FP8 number
};

// What a level is an index into.
enum class Table { none, iq4, fp4, codebook };

struct Layout {
  int bits;
  int span;  // inputs that share a scale
  Scales scales;
  bool minimums = false;  // without them, levels count from the middle of their range
  Table table = Table::none;
};

// IQ4's levels, which lie closer together near zero.
static constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                          1,    13,   25,  38,  53,  69,  89,  113};
// The numbers of FP4 in halves, counted from -6.
static constexpr int8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                          12, 11, 10, 9,  8,  6,  4,  0};

// These have internal linkage, since the kernels of every instruction set compile them.

static constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::int8: return {8, 32, Scales::f16};                       // holds Q8_0
    case Format::int4: return {4, 32, Scales::f16};                       // Q4_0
    case Format::int5: return {5, 32, Scales::f16};                       // Q5_0
    case Format::q5m: return {5, 32, Scales::f16, true};                  // Q5_1 and Q4_1
    case Format::q4k: return {4, 32, Scales::bytes, true};                // Q4_K
    case Format::q5k: return {5, 32, Scales::bytes, true};                // Q5_K
    case Format::q6k: return {6, 16, Scales::bytes};                      // Q6_K
    case Format::q2k: return {2, 16, Scales::nibbles, true};              // Q2_K
    case Format::q3k: return {3, 16, Scales::bytes};                      // Q3_K
    case Format::iq4: return {4, 32, Scales::f16, false, Table::iq4};     // IQ4_NL
    case Format::iq4k: return {4, 32, Scales::bytes, false, Table::iq4};  // IQ4_XS
    case Format::mxfp4: return {4, 32, Scales::e8m0, false, Table::fp4};  // MXFP4
    case Format::nvfp4: return {4, 16, Scales::e4m3, false, Table::fp4};  // NVFP4
    default: return {4, 16, Scales::bytes, false, Table::codebook};       // codings.h, once decoded
  }
}

// Whether floating-point weights can be packed in it.
static constexpr bool quantizes(Format format) {
  return format <= Format::int4 || (format >= Format::q4k && format <= Format::q6k);
}

static constexpr bool is_nested(Layout of) {
  return of.scales == Scales::bytes || of.scales == Scales::nibbles;
}

// Where the 32-bit word of `column` lies in a group's `step`.
static constexpr int word_at(int step, int column) { return 4 * (step * kPanel + column); }

static constexpr int middle_level(Layout of) {
  switch (of.table) {
    case Table::none: return of.bits == 8 ? 0 : 1 << (of.bits - 1);
    case Table::iq4: return 0;
    case Table::fp4: return kFp4Levels[0];
    default: return Codebook::kMiddle;
  }
}

static constexpr int header_bytes(Layout of) {
  return is_nested(of) * (1 + of.minimums) * 2 * kPanel;
}

// Of a span's scale within a group. A minimum of its own is where one more span's would be.
static constexpr int scale_at(Layout of, int span, int column) {
  return word_at(of.bits, 0) + (span * kPanel + column) * (of.scales == Scales::f16 ? 2 : 1);
}

static constexpr int group_bytes(Layout of) {
  return scale_at(of, kGroup / of.span + (of.minimums && of.scales != Scales::nibbles), 0);
}

// Some of the bits of a `quad` of levels, those of the inputs from 4 * quad on.
struct Plane {
  int step, shift;  // where they lie in a group, and in each byte there
  uint32_t mask;    // of as many bits at the bottom of each byte
};

static constexpr int low_bits(Layout of) { return of.bits < 4 ? 2 : of.bits < 8 ? 4 : 8; }

static constexpr Plane plane_of(int first_step, int bits, int quad) {
  return {first_step + quad * bits / 8, quad * bits % 8, 0x01010101u * ((1 << bits) - 1)};
}

static constexpr Plane low_plane(Layout of, int quad) { return plane_of(0, low_bits(of), quad); }

static constexpr Plane high_plane(Layout of, int quad) {
  return plane_of(low_bits(of), of.bits - low_bits(of), quad);
}

// Writes one group's levels from its eight quads. `Word` is 32 bits, or a vector of them.
template <class Word>
static inline void store_levels(Layout of, const Word* quads, int column, uint8_t* group) {
  Word steps[8] = {};
  for (int quad = 0; quad < 8; ++quad) {
    Plane low = low_plane(of, quad), high = high_plane(of, quad);
    steps[low.step] |= (quads[quad] & low.mask) << low.shift;
    if (high.mask) steps[high.step] |= (quads[quad] >> low_bits(of) & high.mask) << high.shift;
  }
  for (int step = 0; step < of.bits; ++step) {
    __builtin_memcpy(group + word_at(step, column), &steps[step], sizeof(Word));
  }
}

}  // namespace foretell
