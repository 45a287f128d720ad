// The integer weight formats. Inputs are quantized too, so a group's dot products are exact.
#pragma once

#include "kernels/formats.h"

namespace {

// A row of inputs from -127 to 127. `Offset` is what the dot product sees added to each weight.
template <class Level, int Offset>
struct IntegerInput {
  static constexpr int kWords = kGroup * sizeof(Level) / 4;  // in a group

  Level values[kBlock];
  float scales[kBlockGroups];
  int32_t corrections[kBlockGroups];  // cancel the offset

  void set(int group, const Floats* from) {
    typedef Level Levels __attribute__((vector_size(kLanes * sizeof(Level))));
    Floats sizes = {};
    FORETELL_EACH(i, kGroup / kLanes) sizes = larger(sizes, magnitude(from[i]));
    float top = largest(sizes), inverse = top > 1e-30f ? 127 / top : 0;
    Ints sums = {};
    FORETELL_EACH(i, kGroup / kLanes) {
      Ints levels = Ints(Words(from[i] * inverse + kRounder) << 24) >> 24;
      store(values + group * kGroup + i * kLanes, __builtin_convertvector(levels, Levels));
      sums += levels;
    }
    scales[group] = top / 127;
    corrections[group] = -Offset * total(sums);
  }

  FORETELL_INLINE Words word(int group, int index) const {
    return splat_word(values + group * kGroup + index * 4 / sizeof(Level));
  }
};

FORETELL_INLINE Words nibbles(Words bytes, int half) { return bytes >> (half * 4) & 0x0f0f0f0fu; }

// `Dots` is how an instruction set sums a group. Each word of inputs meets one `part` of a word of
// weights.
#ifndef FORETELL_DOTS_PAIRS

template <int Bits>
struct Dots {
  using Input = IntegerInput<int8_t, Bits == 8 ? kInt8Offset : 8>;
  static constexpr int kSums = kAccumulators / 2;  // each has an integer sum beside it

  static FORETELL_INLINE Ints start(int32_t correction) { return correction + Ints{}; }
  static FORETELL_INLINE Words part(Words weights, int index) {
    return Bits == 8 ? weights : nibbles(weights, index);
  }
  static FORETELL_INLINE Ints add(Ints sums, Words weights, Words inputs) {
    return Bits == 8 ? dot_int8(sums, weights, inputs) : dot_nibbles(sums, weights, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums, int32_t) { return sums; }
};

#else

// With no four-byte dot product, the integer sums take all the registers. int8 is widened.
template <int Bits>
struct Dots {
  using Input = IntegerInput<int16_t, 0>;
  static constexpr int kSums = kAccumulators;

  static FORETELL_INLINE Ints start(int32_t) { return Ints{}; }
  static FORETELL_INLINE Words part(Words weights, int index) {
    return widen_bytes(weights, index);
  }
  static FORETELL_INLINE Ints add(Ints sums, Words weights, Words inputs) {
    return dot_shorts(sums, weights, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums, int32_t) { return sums >> 8; }
};

// int4 is summed in 16 bits, which a group cannot overflow: 16 * 15 * 127 is 30,480.
template <>
struct Dots<4> : Dots<8> {
  using Input = IntegerInput<int8_t, 8>;

  static FORETELL_INLINE Words part(Words weights, int index) { return nibbles(weights, index); }
  static FORETELL_INLINE Ints add(Ints sums, Words weights, Words inputs) {
    return dot_byte_pairs(sums, weights, inputs);
  }
  static FORETELL_INLINE Ints finish(Ints sums, int32_t correction) {
    return dot_shorts(correction + Ints{}, Words(sums), 0x00010001u + Words{});
  }
};

#endif

// int8 and int4: [four inputs][output][4], then an f16 scale for each output. An int4 byte holds
// input k in its low half and input k + 4 in its high half, each plus 8.
template <int Bits>
struct Quantized : Sized<kGroup * kPanel * Bits / 8 + 2 * kPanel> {
  using Input = typename Dots<Bits>::Input;
  static constexpr int kSteps = kGroup * Bits / 32, kScalesAt = word_at(kSteps, 0);
  static constexpr int kSums = Dots<Bits>::kSums, kParts = Input::kWords / kSteps;

  static Floats levels(Floats weights, Floats scales) {
    Floats ratio = choose(scales == 0.0f, Floats{}, weights / scales);
    return nearest(Bits == 8 ? clamp(ratio, -127, 127) : clamp(ratio, -8, 7));
  }

  // With only 16 levels it pays to try several scales, each refitted by least squares.
  static Floats best_scales(const Tile& tile) {
    Floats peak = {};
    for (Floats weights : tile) peak = choose(magnitude(weights) > magnitude(peak), weights, peak);
    if (Bits == 8) return peak / 127.0f;
    Floats best = {}, best_fit = {};
    for (float reach = 6.8f; reach < 9.3f; reach += 0.3f) {
      Floats cross = {}, squares = splat(1e-9f);
      for (Floats weights : tile) {
        Floats level = levels(weights, peak / -reach);
        cross += level * weights;
        squares += level * level;
      }
      Floats fit = cross * cross / squares;
      best = choose(fit > best_fit, cross / squares, best);
      best_fit = larger(best_fit, fit);
    }
    return best;
  }

  static void pack(const Tile& tile, int column, uint8_t* group) {
    Shorts scales = saturate_f16(best_scales(tile));
    store(group + kScalesAt + 2 * column, scales);
    for (int step = 0; step < kSteps; ++step) {
      Words word = {};
      for (int i = 0; i < 32 / Bits; ++i) {
        Ints level = to_ints(levels(tile[step * 32 / Bits + i], from_f16(scales)));
        word |= Words(Bits == 8 ? level & 0xff : level + 8) << (i % 4 * 8 + i / 4 * 4);
      }
      store(group + word_at(step, column), word);
    }
  }

  template <int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], const uint8_t* block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    const uint8_t* group = block + index * Quantized::kBytes;
    Ints dots[Rows][Vectors];
    FORETELL_EACH(r, Rows) {
      FORETELL_EACH(v, Vectors) dots[r][v] = Dots<Bits>::start(inputs[r].corrections[index]);
    }
    FORETELL_EACH(word, Input::kWords) {
      Words weights[Vectors];
      FORETELL_EACH(v, Vectors) {
        Words stored = load<Words>(group + word_at(word / kParts, column + v * kLanes));
        weights[v] = Dots<Bits>::part(stored, word % kParts);
      }
      prefetcher.consumed<Vectors * sizeof(Words) / kParts>();
      FORETELL_EACH(r, Rows) {
        Words input = inputs[r].word(index, word);
        FORETELL_EACH(v, Vectors) dots[r][v] = Dots<Bits>::add(dots[r][v], weights[v], input);
      }
    }
    prefetcher.consumed<Vectors * sizeof(Shorts)>();
    FORETELL_EACH(v, Vectors) {
      Floats scales = from_f16(load<Shorts>(group + kScalesAt + 2 * (column + v * kLanes)));
      FORETELL_EACH(r, Rows) {
        Floats scale = scales * inputs[r].scales[index];
        Ints dot = Dots<Bits>::finish(dots[r][v], inputs[r].corrections[index]);
        sums[r][v] = multiply_add(to_floats(dot), scale, sums[r][v]);
      }
    }
  }
};

}  // namespace
