// Weight formats. Each says how a group of kGroup inputs by kPanel outputs is stored (`pack`), what
// form a row of inputs takes (`Input`), and how the two are multiplied (`accumulate`, which adds
// the group `index` of a block).
//
// A vector's lanes are always different outputs, so no sum ever crosses lanes.
#pragma once

#include "kernels/arithmetic.h"

namespace {

using Tile = Floats[kGroup];  // one group's weights for kLanes outputs

// Where the 32-bit word of `column` lies in a group's `step`.
constexpr int word_at(int step, int column) { return 4 * (step * kPanel + column); }

constexpr int kBlockGroups = kBlock / kGroup;

// A format whose groups are all of one size.
template <int Bytes>
struct Sized {
  static constexpr int kBytes = Bytes;

  static size_t block_bytes(const uint8_t*, int groups) { return size_t(groups) * Bytes; }
};

struct FloatInput {
  float values[kBlock];

  void set(int group, const Floats* from) { memcpy(values + group * kGroup, from, 4 * kGroup); }
};

struct Bf16Input {
  uint16_t values[kBlock];

  void set(int group, const Floats* from) {
    FORETELL_EACH(i, kGroup / kLanes) {
      store(values + group * kGroup + i * kLanes,
            __builtin_convertvector(to_bf16(from[i]), Shorts));
    }
  }
};

// `Offset` is what the dot product sees added to each weight.
template <int Offset>
struct ByteInput {
  int8_t values[kBlock];
  float scales[kBlock / kGroup];
  int32_t corrections[kBlock / kGroup];  // cancel the offset

  void set(int group, const Floats* from) {
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    Floats sizes = {};
    FORETELL_EACH(i, kGroup / kLanes) sizes = larger(sizes, magnitude(from[i]));
    float top = largest(sizes), inverse = top > 1e-30f ? 127 / top : 0;
    Ints sums = {};
    FORETELL_EACH(i, kGroup / kLanes) {
      Ints levels = Ints(Words(from[i] * inverse + kRounder) << 24) >> 24;
      store(values + group * kGroup + i * kLanes, __builtin_convertvector(levels, Bytes));
      sums += levels;
    }
    scales[group] = top / 127;
    corrections[group] = -Offset * total(sums);
  }
};

template <int Rows, int Vectors>
FORETELL_INLINE void add_outer(Floats (&sums)[Rows][Vectors], const Floats (&weights)[Vectors],
                               const FloatInput* inputs, int index) {
  FORETELL_EACH(r, Rows) {
    Floats input = splat(inputs[r].values[index]);
    FORETELL_EACH(v, Vectors) sums[r][v] = multiply_add(weights[v], input, sums[r][v]);
  }
}

FORETELL_INLINE Floats widen(const float* from) { return load<Floats>(from); }
FORETELL_INLINE Floats widen(const uint16_t* from) { return from_f16(load<Shorts>(from)); }
FORETELL_INLINE void narrow(float* to, Floats values) { store(to, values); }
FORETELL_INLINE void narrow(uint16_t* to, Floats values) { store(to, saturate_f16(values)); }

// f32 and f16: [input][output].
template <class Stored>
struct Plain : Sized<kGroup * kPanel * sizeof(Stored)> {
  using Input = FloatInput;
  static constexpr int kSums = kAccumulators;

  static void pack(const Tile& tile, int column, uint8_t* group) {
    for (int k = 0; k < kGroup; ++k) {
      narrow(reinterpret_cast<Stored*>(group) + k * kPanel + column, tile[k]);
    }
  }

  template <int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], const uint8_t* block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    const Stored* stored =
        reinterpret_cast<const Stored*>(block) + index * kGroup * kPanel + column;
    _Pragma("GCC unroll 2") for (int k = 0; k < kGroup; ++k) {
      Floats weights[Vectors];
      FORETELL_EACH(v, Vectors) weights[v] = widen(stored + k * kPanel + v * kLanes);
      prefetcher.consumed<Vectors * kLanes * sizeof(Stored)>();
      add_outer(sums, weights, inputs, index * kGroup + k);
    }
  }
};

// [pair of inputs][output][2].
struct Bf16 : Sized<kGroup * kPanel * 2> {
#ifdef FORETELL_DOTS_BF16
  using Input = Bf16Input;
#else
  using Input = FloatInput;
#endif
  static constexpr int kSums = kAccumulators;

  static void pack(const Tile& tile, int column, uint8_t* group) {
    for (int k = 0; k < kGroup; k += 2) {
      store(group + word_at(k / 2, column), to_bf16(tile[k]) | to_bf16(tile[k + 1]) << 16);
    }
  }

  template <int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], const uint8_t* block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    add_group(sums, block + index * kBytes, column, inputs, index, prefetcher);
  }

#ifdef FORETELL_DOTS_BF16
  template <int Rows, int Vectors>
  static FORETELL_INLINE void add_pairs(Floats (&sums)[Rows][Vectors],
                                        const Words (&weights)[Vectors], const Input* inputs,
                                        int k) {
    FORETELL_EACH(r, Rows) {
      Words input = splat_word(inputs[r].values + k);
      FORETELL_EACH(v, Vectors) sums[r][v] = dot_bf16(sums[r][v], weights[v], input);
    }
  }
#endif

  template <int Rows, int Vectors>
  static FORETELL_INLINE void add_group(Floats (&sums)[Rows][Vectors], const uint8_t* group,
                                        int column, const Input* inputs, int index,
                                        Prefetcher& prefetcher) {
    _Pragma("GCC unroll 2") for (int step = 0; step < kGroup / 2; ++step) {
      const uint8_t* pairs = group + word_at(step, column);
      int k = index * kGroup + 2 * step;
      prefetcher.consumed<Vectors * sizeof(Words)>();
#ifdef FORETELL_DOTS_BF16
      Words weights[Vectors];
      FORETELL_EACH(v, Vectors) weights[v] = load<Words>(pairs + v * sizeof(Words));
      add_pairs(sums, weights, inputs, k);
#else
      Floats weights[Vectors];
      FORETELL_EACH(v, Vectors) weights[v] = Floats(load<Words>(pairs + v * sizeof(Words)) << 16);
      add_outer(sums, weights, inputs, k);
      FORETELL_EACH(v, Vectors) {
        weights[v] = Floats(load<Words>(pairs + v * sizeof(Words)) & 0xffff0000u);
      }
      add_outer(sums, weights, inputs, k + 1);
#endif
    }
  }
};

// int8 and int4: [four inputs][output][4], then an f16 scale for each output. An int4 byte holds
// input k in its low half and input k + 4 in its high half, each plus 8.
template <int Bits>
struct Quantized : Sized<kGroup * kPanel * Bits / 8 + 2 * kPanel> {
  using Input = ByteInput<Bits == 8 ? kInt8Offset : 8>;
  static constexpr int kSteps = kGroup * Bits / 32, kScalesAt = word_at(kSteps, 0);
  static constexpr int kSums = kAccumulators / 2;  // each has an integer sum beside it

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
      FORETELL_EACH(v, Vectors) dots[r][v] = inputs[r].corrections[index] + Ints{};
    }
    FORETELL_EACH(quad, kGroup / 4) {
      Words weights[Vectors];
      FORETELL_EACH(v, Vectors) {
        weights[v] = load<Words>(group + word_at(quad * Bits / 8, column + v * kLanes));
        if (Bits == 4) weights[v] = weights[v] >> (quad % 2 * 4) & 0x0f0f0f0fu;
      }
      prefetcher.consumed<Vectors * sizeof(Words) * Bits / 8>();
      FORETELL_EACH(r, Rows) {
        Words input = splat_word(inputs[r].values + index * kGroup + 4 * quad);
        FORETELL_EACH(v, Vectors) {
          dots[r][v] = Bits == 8 ? dot_int8(dots[r][v], weights[v], input)
                                 : dot_nibbles(dots[r][v], weights[v], input);
        }
      }
    }
    prefetcher.consumed<Vectors * sizeof(Shorts)>();
    FORETELL_EACH(v, Vectors) {
      Floats scales = from_f16(load<Shorts>(group + kScalesAt + 2 * (column + v * kLanes)));
      FORETELL_EACH(r, Rows) {
        Floats scale = scales * inputs[r].scales[index];
        sums[r][v] = multiply_add(to_floats(dots[r][v]), scale, sums[r][v]);
      }
    }
  }
};

template <class Body>
FORETELL_INLINE auto with_format(Format format, Body body) {
  switch (format) {
    case Format::f32: return body(Plain<float>{});
    case Format::f16: return body(Plain<uint16_t>{});
    case Format::compact:  // packed and fed as bf16 is
    case Format::bf16: return body(Bf16{});
    case Format::int8: return body(Quantized<8>{});
    default: return body(Quantized<4>{});
  }
}

}  // namespace
