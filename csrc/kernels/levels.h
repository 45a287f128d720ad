// Reading the integer formats' levels and scales, and their exact products with a group of inputs.
#pragma once

#include "kernels/inputs.h"

namespace {

// Rows that one sweep of a block takes: with two vectors of outputs, 12 dot products at a time.
// That hides their latency, and leaves registers for the sums that they are scaled into. The
// portable set needs its registers for the dot products themselves.
constexpr int kIntegerRows = kAccumulators < 12 ? 2 : 6;

#ifndef FORETELL_HIGH_NIBBLES
FORETELL_INLINE Words high_nibbles(Words bytes) { return bytes >> 4 & 0x0f0f0f0fu; }
#endif

// Shifts the bit at `from` to `to`.
FORETELL_INLINE Words moved(Words bits, int from, int to) {
  return from < to ? bits << (to - from) : bits >> (from - to);
}

template <Format Kind>
struct Levels : Sized<group_bytes(layout_of(Kind)), header_bytes(layout_of(Kind))> {
  static constexpr Format kFormat = Kind;
  static constexpr Layout kLayout = layout_of(Kind);
  static constexpr int kMiddle = middle_level(kLayout), kSpans = kGroup / kLayout.span;
  using Dot = Dots<!kMiddle>;
  static constexpr int kWords = kGroup * sizeof(typename Dot::Level) / 4, kParts = kWords / 8;
  static constexpr int kSums = 2 * kIntegerRows;
  // Unpacked, a group is its words of levels, the scales of each span, and the minimums.
  static constexpr int kUnpackedWords = kWords + kSpans + kLayout.minimums;

  static FORETELL_INLINE const uint8_t* group_at(const uint8_t* block, int index) {
    return block + header_bytes(kLayout) + index * Levels::kBytes;
  }

  // Of four inputs, a byte for each.
  static FORETELL_INLINE Words levels(const uint8_t* group, int quad, int column) {
    constexpr int kLow = low_bits(kLayout);
    Plane low = low_plane(kLayout, quad), high = high_plane(kLayout, quad);
    Words bytes = load<Words>(group + word_at(low.step, column));
    Words own = kLow == 4 && low.shift ? high_nibbles(bytes) : bytes >> low.shift & low.mask;
    if constexpr (kLayout.table == Table::iq4) return look_up_nibbles(kIq4Levels, own);
    if constexpr (kLayout.table == Table::fp4) return look_up_nibbles(kFp4Levels, own);
    if (!high.mask) return own;
    bytes = load<Words>(group + word_at(high.step, column));
    return own | (moved(bytes, high.shift, kLow) & high.mask << kLow);
  }

  // In a nested format, a span's scales are counts of a unit. So are the minimums, which are the
  // spans after the last.
  static FORETELL_INLINE Ints counts(const uint8_t* group, int span, int column) {
    if constexpr (kLayout.scales == Scales::nibbles) {
      return from_bytes(group + scale_at(kLayout, span % kSpans, column)) >> span / kSpans * 4 & 15;
    }
    return from_bytes(group + scale_at(kLayout, span, column));
  }

  static FORETELL_INLINE Floats units(const uint8_t* block, int span, int column) {
    return from_f16(load<Shorts>(block + 2 * (span / kSpans * kPanel + column)));
  }

  // A span's scales, or the minimums, in any format.
  static FORETELL_INLINE Floats factors(const uint8_t* block, int index, int span, int column) {
    const uint8_t* group = group_at(block, index);
    switch (kLayout.scales) {
      case Scales::f16: return from_f16(load<Shorts>(group + scale_at(kLayout, span, column)));
      // Both are halved, as FP4's levels are doubled. 2^120 makes up for FP8's smaller bias.
      case Scales::e8m0: return Floats(Words(counts(group, span, column) & 0xff) << 23) * 0.5f;
      case Scales::e4m3: return Floats(counts(group, span, column) << 20) * 0x1p119f;
      default: return to_floats(counts(group, span, column)) * units(block, span, column);
    }
  }

  static void unpack(const uint8_t* block, int index, int column, float* out) {
    int lane = column % kLanes, first = column - lane;
    for (int quad = 0; quad < 8; ++quad) {
      int span = quad * kSpans / 8;
      float scale = factors(block, index, span, first)[lane];
      float minimum = kLayout.minimums ? factors(block, index, kSpans + span, first)[lane] : 0;
      uint32_t word = levels(group_at(block, index), quad, first)[lane];
      for (int i = 0; i < 4; ++i) {
        int level = int8_t(word >> 8 * i) - (kLayout.minimums ? 0 : kMiddle);
        out[4 * quad + i] = scale * level - minimum;
      }
    }
  }

  // What `unpack()` gives for one of a group's unpacked words. Only a block's first sweep calls it.
  template <Sweep Which, class Unpack>
  static FORETELL_INLINE auto once(Block<Which> block, int index, int word, int column,
                                   Unpack unpack) {
    uint32_t* kept = block.unpacked + (index * kUnpackedWords + word) * kPanel + column;
    auto value = Which == Sweep::later ? load<decltype(unpack())>(kept) : unpack();
    if (Which == Sweep::first) store(kept, value);
    return value;
  }

  template <Sweep Which>
  static FORETELL_INLINE Words weights(Block<Which> block, int index, int word, int column) {
    return once(block, index, word, column, [&]() FORETELL_ALWAYS {
      return Dot::part(levels(group_at(block.packed, index), word / kParts, column), word % kParts);
    });
  }

  // The dot products of one span of the group `index`.
  template <Sweep Which, int Rows, int Vectors, class Input>
  static FORETELL_INLINE void multiply_span(Ints (&dots)[Rows][Vectors], Block<Which> block,
                                            int column, const Input* inputs, int index, int span,
                                            Prefetcher& prefetcher) {
    constexpr bool kIsDecoded = kLayout.table == Table::codebook;  // and so prefetched already
    constexpr int kSwept = kIsDecoded ? 0 : parts(Levels::kBytes * Vectors * kLanes, kPanel);
    constexpr int kPrefetches =
        Which == Sweep::only && Vectors * kLanes == kPanel ? 2 : 1;  // in a group
    FORETELL_EACH(r, Rows) {
      FORETELL_EACH(v, Vectors) dots[r][v] = inputs[r].start(index, span);
    }
    int paired = multiply_row_pairs(dots, block, column, inputs, index, span);
    FORETELL_EACH(at, kWords / kSpans) {
      int word = span * kWords / kSpans + at;
      Words own[Vectors];
      FORETELL_EACH(v, Vectors) own[v] = weights(block, index, word, column + v * kLanes);
      if (word % (kWords / kPrefetches) == 0) prefetcher.consumed<parts(kSwept, kPrefetches)>();
      FORETELL_UNROLL for (int r = paired; r < Rows; ++r) {
#ifdef FORETELL_DOTS_FROM_MEMORY
        if (r %
            3) {  // fewer instructions but more loads, so not every row, or loads would bound it
          const int8_t* from = inputs[r].values + index * kGroup + 4 * word;
          FORETELL_EACH(v, Vectors) dots[r][v] = dot_bytes_at(dots[r][v], own[v], from);
          continue;
        }
#endif
        Words input = inputs[r].word(index, word);
        FORETELL_EACH(v, Vectors) dots[r][v] = Dot::add(dots[r][v], own[v], input);
      }
    }
  }

  // Returns how many rows it took. The sums are integers, so a row's are the same with a partner as
  // without.
#ifdef FORETELL_DOTS_TWO_ROWS
  template <Sweep Which, int Rows, int Vectors, class Input>
  static FORETELL_INLINE int multiply_row_pairs(Ints (&dots)[Rows][Vectors], Block<Which> block,
                                                int column, const Input* inputs, int index,
                                                int span) {
    FORETELL_EACH(v, Vectors) {
      FORETELL_EACH(pair, Rows / 2) untangle(dots[2 * pair][v], dots[2 * pair + 1][v]);
      FORETELL_EACH(step, 4 / kSpans) {
        int quad = span * 8 / kSpans + 2 * step, at = index * kGroup + 4 * quad;
        Words low = weights(block, index, quad, column + v * kLanes);
        Words high = weights(block, index, quad + 1, column + v * kLanes);
        FORETELL_EACH(pair, Rows / 2) {
          dot_two_rows(dots[2 * pair][v], dots[2 * pair + 1][v], low, high,
                       inputs[2 * pair].values + at, inputs[2 * pair + 1].values + at);
        }
      }
      FORETELL_EACH(pair, Rows / 2) untangle(dots[2 * pair][v], dots[2 * pair + 1][v]);
    }
    return Rows / 2 * 2;
  }
#else
  template <class... Unused>
  static FORETELL_INLINE int multiply_row_pairs(const Unused&...) {
    return 0;
  }
#endif
};

}  // namespace
