// The integer weight formats. Inputs are quantized too, so a group's dot products are exact.
#pragma once

#include "kernels/formats.h"

namespace {

// A row of inputs from -127 to 127. `Offset` is what the dot product sees added to each level.
template <class Level, int Offset, int Span = kGroup>
struct IntegerInput {
  static constexpr int kWords = kGroup * sizeof(Level) / 4;  // in a group
  static constexpr int kSpans = kGroup / Span;

  Level values[kBlock];
  float scales[kBlockGroups];
  float totals[kBlockGroups];                  // of the inputs as rounded, for the minimums
  int32_t corrections[kBlockGroups * kSpans];  // cancel the offset

  void set(int group, const Floats* from) {
    typedef Level Levels __attribute__((vector_size(kLanes * sizeof(Level))));
    Floats sizes = {};
    FORETELL_EACH(i, kGroup / kLanes) sizes = larger(sizes, magnitude(from[i]));
    float top = largest(sizes), inverse = top > 1e-30f ? 127 / top : 0;
    Ints sums[kSpans] = {}, all = {};
    FORETELL_EACH(i, kGroup / kLanes) {
      Ints levels = Ints(Words(from[i] * inverse + kRounder) << 24) >> 24;
      store(values + group * kGroup + i * kLanes, __builtin_convertvector(levels, Levels));
      sums[i * kLanes / Span] += levels;
      all += levels;
    }
    scales[group] = top / 127;
    totals[group] = top / 127 * total(all);
    FORETELL_EACH(span, kSpans) corrections[group * kSpans + span] = as_start(-Offset * sums[span]);
  }

  FORETELL_INLINE Words word(int group, int index) const {
    return splat_word(values + group * kGroup + index * 4 / sizeof(Level));
  }

  // As the dot products will sum them.
  static int32_t as_start(Ints terms) {
#ifdef FORETELL_DOTS_PAIRS
    int pairs[2] = {};
    FORETELL_EACH(lane, kLanes) pairs[lane / 2 % 2] += terms[lane];
    return int32_t(uint32_t(pairs[1]) << 16 | uint16_t(pairs[0]));
#else
    return total(terms);
#endif
  }
};

// `Dots` is how an instruction set sums a span whose levels count from `Middle`, or are signed if
// that is 0. Each word of inputs meets one `part` of a word of levels.
#ifndef FORETELL_DOTS_PAIRS

template <int Middle, int Span>
struct Dots {
  using Input = IntegerInput<int8_t, Middle ? Middle : kInt8Offset, Span>;
  // Each has an integer sum beside it. Of 16 registers, those take all, or they would wait.
  static constexpr int kSums = kLanes == 8 ? kAccumulators : kAccumulators / 2;

  static FORETELL_INLINE Ints start(int32_t correction) { return correction + Ints{}; }
  static FORETELL_INLINE Words part(Words levels, int) { return levels; }
  static FORETELL_INLINE Ints add(Ints sums, Words levels, Words inputs) {
    return Middle ? dot_unsigned(sums, levels, inputs) : dot_int8(sums, levels, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums) { return sums; }
};

#else

// With no four-byte dot product, the integer sums take all the registers. They have 16 bits and may
// wrap around on the way, since the result fits: half a span of products is at most 256 * 127.
template <int Middle, int Span>
struct Dots {
  static_assert(Middle * Span / 2 <= 256);
  using Input = IntegerInput<int8_t, Middle, Span>;
  static constexpr int kSums = kAccumulators;

  static FORETELL_INLINE Ints start(int32_t correction) { return correction + Ints{}; }
  static FORETELL_INLINE Words part(Words levels, int) { return levels; }
  static FORETELL_INLINE Ints add(Ints sums, Words levels, Words inputs) {
    return dot_byte_pairs(sums, levels, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums) {
    return Ints(multiply_shorts(Words(sums), 0x00010001u + Words{}));
  }
};

// Signed bytes are widened.
template <int Span>
struct Dots<0, Span> {
  using Input = IntegerInput<int16_t, 0>;
  static constexpr int kSums = kAccumulators;

  static FORETELL_INLINE Ints start(int32_t) { return Ints{}; }
  static FORETELL_INLINE Words part(Words levels, int index) { return widen_bytes(levels, index); }
  static FORETELL_INLINE Ints add(Ints sums, Words levels, Words inputs) {
    return dot_shorts(sums, levels, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums) { return sums >> 8; }
};

#endif

template <Format Kind>
struct Quantized : Sized<group_bytes(layout_of(Kind)), header_bytes(layout_of(Kind))> {
  static constexpr Layout kLayout = layout_of(Kind);
  static constexpr int kMiddle = middle_level(kLayout), kSpans = kGroup / kLayout.span;
  using Dot = Dots<kMiddle, kLayout.span>;
  using Input = typename Dot::Input;
  static constexpr int kSums = Dot::kSums, kParts = Input::kWords / 8;

  static FORETELL_INLINE const uint8_t* group_at(const uint8_t* block, int index) {
    return block + header_bytes(kLayout) + index * Quantized::kBytes;
  }

  // Of four inputs, a byte for each.
  static FORETELL_INLINE Words levels(const uint8_t* group, int quad, int column) {
    if constexpr (kLayout.bits == 8) return load<Words>(group + word_at(quad, column));
    Words low = load<Words>(group + word_at(quad / 2, column)) >> (quad % 2 * 4) & 0x0f0f0f0fu;
    if constexpr (kLayout.table) return look_up_nibbles(kLevelTable, low);
    if constexpr (kLayout.bits == 4) return low;
    Words high = load<Words>(group + word_at(high_step(kLayout, quad), column));
    int shift = high_shift(kLayout, quad);
    high = shift < 4 ? high << (4 - shift) : high >> (shift - 4);
    return low | (high & (kLayout.bits == 5 ? 0x10101010u : 0x30303030u));
  }

  // A span's scales or, for the span after the last, the minimums.
  static FORETELL_INLINE Floats factors(const uint8_t* block, const uint8_t* group, int span,
                                        int column) {
    const uint8_t* own = group + scale_at(kLayout, span, column);
    if constexpr (!kLayout.nested) return from_f16(load<Shorts>(own));
    return from_bytes(own) * from_f16(load<Shorts>(block + 2 * (span / kSpans * kPanel + column)));
  }

  static void unpack(const uint8_t* block, int index, int column, float* out) {
    const uint8_t* group = group_at(block, index);
    int lane = column % kLanes, first = column - lane;
    float minimum = kLayout.minimums ? factors(block, group, kSpans, first)[lane] : 0;
    for (int quad = 0; quad < 8; ++quad) {
      float scale = factors(block, group, quad * kSpans / 8, first)[lane];
      uint32_t word = levels(group, quad, first)[lane];
      for (int i = 0; i < 4; ++i) {
        int level = int8_t(word >> 8 * i) - (kLayout.minimums ? 0 : kMiddle);
        out[4 * quad + i] = scale * level - minimum;
      }
    }
  }

#ifdef FORETELL_DOTS_TWO_ROWS
  // The sums are integers, so a row's are the same with a partner as without.
  template <int Rows, int Vectors>
  static FORETELL_INLINE void add_row_pairs(Ints (&dots)[Rows][Vectors], const uint8_t* group,
                                            int column, const Input* inputs, int index, int span) {
    FORETELL_EACH(pair, Rows / 2) {
      FORETELL_EACH(v, Vectors) {
        Ints &first = dots[2 * pair][v], &second = dots[2 * pair + 1][v];
        untangle(first, second);
        FORETELL_EACH(step, 4 / kSpans) {
          int quad = span * 8 / kSpans + 2 * step, at = index * kGroup + 4 * quad,
              own = column + v * kLanes;
          dot_two_rows(first, second, levels(group, quad, own), levels(group, quad + 1, own),
                       inputs[2 * pair].values + at, inputs[2 * pair + 1].values + at);
        }
        untangle(first, second);
      }
    }
  }
#endif

  template <int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], const uint8_t* block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    constexpr int kSpanWords = Input::kWords / kSpans;
    constexpr int kSwept = parts(Quantized::kBytes * Vectors * kLanes, kPanel);  // bytes
    constexpr int kLines = parts(kSwept, 64);
    const uint8_t* group = group_at(block, index);
    FORETELL_EACH(span, kSpans) {
      Ints dots[Rows][Vectors];
      FORETELL_EACH(r, Rows) {
        FORETELL_EACH(v, Vectors)
          dots[r][v] = Dot::start(inputs[r].corrections[index * kSpans + span]);
      }
#ifdef FORETELL_DOTS_TWO_ROWS
      constexpr int kPaired = Rows / 2 * 2;
      add_row_pairs(dots, group, column, inputs, index, span);
#else
      constexpr int kPaired = 0;
#endif
      FORETELL_EACH(at, kSpanWords) {
        int word = span * kSpanWords + at;
        Words weights[Vectors];
        FORETELL_EACH(v, Vectors) {
          weights[v] = Dot::part(levels(group, word / kParts, column + v * kLanes), word % kParts);
        }
        for (int line = word * kLines / Input::kWords; line < (word + 1) * kLines / Input::kWords;
             ++line) {
          prefetcher.consumed<parts(kSwept, kLines)>();
        }
        FORETELL_UNROLL for (int r = kPaired; r < Rows; ++r) {
          Words input = inputs[r].word(index, word);
          FORETELL_EACH(v, Vectors) dots[r][v] = Dot::add(dots[r][v], weights[v], input);
        }
      }
      FORETELL_EACH(v, Vectors) {
        Floats scales = factors(block, group, span, column + v * kLanes), offsets = {};
        if constexpr (kLayout.minimums) {  // the dot products counted the levels from the middle
          offsets = multiply_add(scales, splat(kMiddle),
                                 -factors(block, group, kSpans, column + v * kLanes));
        }
        FORETELL_EACH(r, Rows) {
          Floats scale = scales * inputs[r].scales[index];
          sums[r][v] = multiply_add(to_floats(Dot::finish(dots[r][v])), scale, sums[r][v]);
          if constexpr (kLayout.minimums) {
            sums[r][v] = multiply_add(offsets, splat(inputs[r].totals[index]), sums[r][v]);
          }
        }
      }
    }
  }
};

}  // namespace
