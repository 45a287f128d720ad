// Weight formats. Each says how a group of kGroup inputs by kPanel outputs is stored (`pack`), what
// form a row of inputs takes (`Input`), and how the two are multiplied (`accumulate`, which adds
// the group `index` of a block, or `add_block`).
//
// A vector's lanes are always different outputs, so no sum ever crosses lanes.
#pragma once

#include "kernels/prefetcher.h"
#include "layouts.h"

namespace {

using Tile = Floats[kGroup];  // one group's weights for kLanes outputs

constexpr int kBlockGroups = kBlock / kGroup;

// A block is swept once for every few rows. The first of several sweeps keeps what it unpacks, and
// the later ones read that.
enum class Sweep { only, first, later };

template <Sweep>
struct Block {
  const uint8_t* packed;
  uint32_t* unpacked;  // [group][kUnpackedWords][kPanel]
};

// A format whose groups are all of one size, after a header for the block.
template <int Bytes, int Header = 0>
struct Sized {
  static constexpr int kBytes = Bytes;
  static constexpr int kUnpackedWords = 0;  // that are kept of a group, for each output

  static size_t block_bytes(const uint8_t*, int groups) { return Header + size_t(groups) * Bytes; }
};

struct FloatInput {
  float values[kBlock];

  void set(const Floats* from) { memcpy(values, from, sizeof values); }
};

struct Bf16Input {
  uint16_t values[kBlock];

  void set(const Floats* from) {
    for (int i = 0; i < kBlock / kLanes; ++i) {
      store(values + i * kLanes, __builtin_convertvector(to_bf16(from[i]), Shorts));
    }
  }
};

// With 16 registers, the compiler spills the sums if it may interleave two steps.
constexpr int kUnrolled = kAccumulators > 16 ? 8 : 1;

// Calls `body` for each of a group's steps, which read `Bytes` each, and prefetches between them.
template <int Steps, int Bytes, class Body>
FORETELL_INLINE void paced(Prefetcher& prefetcher, Body body) {
  constexpr int kRun = least(Steps, most(1, Prefetcher::kRunBytes / Bytes));
  _Pragma("GCC unroll 1") for (int first = 0; first < Steps; first += kRun) {
    prefetcher.consumed<kRun * Bytes>();
    _Pragma("GCC unroll kUnrolled") for (int step = 0; step < kRun; ++step) body(first + step);
  }
}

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

  static void unpack(const uint8_t* block, int index, int column, float* out) {
    const Stored* weights = reinterpret_cast<const Stored*>(block) + index * kGroup * kPanel;
    for (int k = 0; k < kGroup; ++k) {
      out[k] = widen(weights + k * kPanel + column / kLanes * kLanes)[column % kLanes];
    }
  }

  template <int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], Block<Sweep::only> block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    const Stored* stored =
        reinterpret_cast<const Stored*>(block.packed) + index * kGroup * kPanel + column;
    paced<kGroup, Vectors * kLanes * sizeof(Stored)>(prefetcher, [&](int k) FORETELL_ALWAYS {
      Floats weights[Vectors];
      FORETELL_EACH(v, Vectors) weights[v] = widen(stored + k * kPanel + v * kLanes);
      add_outer(sums, weights, inputs, index * kGroup + k);
    });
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

  static void unpack(const uint8_t* block, int index, int column, float* out) {
    for (int k = 0; k < kGroup; ++k) {
      uint32_t pair = load<uint32_t>(block + index * kBytes + word_at(k / 2, column));
      store(out + k, k % 2 ? pair & 0xffff0000u : pair << 16);
    }
  }

  template <int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], Block<Sweep::only> block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    add_group(sums, block.packed + index * kBytes, column, inputs, index, prefetcher);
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
    paced<kGroup / 2, Vectors * sizeof(Words)>(prefetcher, [&](int step) FORETELL_ALWAYS {
      const uint8_t* pairs = group + word_at(step, column);
      int k = index * kGroup + 2 * step;
#ifdef FORETELL_DOTS_BF16
      Words weights[Vectors];
      FORETELL_EACH(v, Vectors) weights[v] = load<Words>(pairs + v * sizeof(Words));
      add_pairs(sums, weights, inputs, k);
#else
      Floats weights[Vectors];
      FORETELL_EACH(v, Vectors) weights[v] = Floats(load<Words>(pairs + v * sizeof(Words)) << 16);
      add_outer(sums, weights, inputs, k);
      // Both are loaded again: with 16 registers, holding either would spill a sum.
      static constexpr uint32_t kHighHalf = 0xffff0000u;
      const uint32_t* mask = &kHighHalf;
      asm("" : "+r"(pairs), "+r"(mask));
      FORETELL_EACH(v, Vectors) {
        weights[v] = Floats(load<Words>(pairs + v * sizeof(Words)) & *mask);
      }
      add_outer(sums, weights, inputs, k + 1);
#endif
    });
  }
};

}  // namespace
