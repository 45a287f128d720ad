// Exact dot products of integer levels and inputs, in each instruction set's own way.
//
// `Dots` sums a span whose levels are signed or not. Each word of inputs meets one `part` of a word
// of levels, and the products see `kOffset` added to each level.
#pragma once

#include "kernels/arithmetic.h"

namespace {

// Two numbers of 16 bits in each word.
FORETELL_INLINE Words paired(Ints low, Ints high) {
  return (Words(low) & 0xffffu) | Words(high) << 16;
}

#ifndef FORETELL_DOTS_PAIRS

template <bool Signed>
struct Dots {
  using Level = int8_t;
  static constexpr int kOffset = Signed ? kInt8Offset : 0;

  static FORETELL_INLINE Words part(Words levels, int) {
    return levels ^ kOffset * 0x01010101u;  // adds 0 or 128
  }
  static FORETELL_INLINE Ints add(Ints sums, Words levels, Words inputs) {
    return dot_bytes(sums, levels, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums) { return sums; }
};

// A term for each input of a span, summed as the dot products hold their sums.
FORETELL_INLINE int32_t as_dots(Ints terms) { return total(terms); }

#else

// With no four-byte dot product, a word holds two sums of 16 bits. They may wrap around on the way,
// since the result fits.
template <bool Signed>
struct Dots {
  using Level = int8_t;
  static constexpr int kOffset = 0;

  static FORETELL_INLINE Words part(Words levels, int) { return levels; }
  static FORETELL_INLINE Ints add(Ints sums, Words levels, Words inputs) {
    return dot_byte_pairs(sums, levels, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums) {
    return Ints(multiply_shorts(Words(sums), 0x00010001u + Words{}));
  }
};

// Signed bytes are widened.
template <>
struct Dots<true> {
  using Level = int16_t;
  static constexpr int kOffset = 0;

  static FORETELL_INLINE Words part(Words levels, int index) { return widen_bytes(levels, index); }
  static FORETELL_INLINE Ints add(Ints sums, Words levels, Words inputs) {
    return dot_shorts(sums, levels, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums) { return sums >> 8; }
};

FORETELL_INLINE int32_t as_dots(Ints terms) {
  Four<int32_t> four = fold(terms, [](auto a, auto b) { return a + b; });
  return int32_t(uint32_t(four[2] + four[3]) << 16 | uint16_t(four[0] + four[1]));
}

#endif

// Integer scales for dot products that fit 16 bits. `as_scales` gives them the form that the other
// two take, `multiplied` takes one small number in that form, and `add_scaled` applies them.
#ifdef FORETELL_DOTS_SHORTS

#ifdef FORETELL_DOTS_PAIRS
constexpr uint32_t kScaleOne = 0x00010001;
FORETELL_INLINE Words as_scales(Ints scales) { return paired(scales, scales); }
#else
constexpr uint32_t kScaleOne = 1;
FORETELL_INLINE Words as_scales(Ints scales) { return paired(scales, Ints{}); }
#endif

FORETELL_INLINE Words multiplied(Words scales, Words by) {
  typedef uint16_t Halves __attribute__((vector_size(sizeof(Words))));
  return Words(Halves(scales) * Halves(by));
}

FORETELL_INLINE Ints add_scaled(Ints sums, Ints dots, Words scales) {
  return dot_shorts(sums, Words(dots), scales);
}

#else

constexpr uint32_t kScaleOne = 1;
FORETELL_INLINE Words as_scales(Ints scales) { return Words(scales); }
FORETELL_INLINE Words multiplied(Words scales, Words by) { return scales * by; }

FORETELL_INLINE Ints add_scaled(Ints sums, Ints dots, Words scales) {
  return sums + dots * Ints(scales);
}

// Adds the products of each word's two halves.
FORETELL_INLINE Ints dot_shorts(Ints sums, Words first, Words second) {
  return sums + (Ints(first << 16) >> 16) * (Ints(second << 16) >> 16) +
         (Ints(first) >> 16) * (Ints(second) >> 16);
}

#endif

}  // namespace
