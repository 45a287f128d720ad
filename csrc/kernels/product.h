// The matrix product, written once over the weight formats.
#pragma once

#include "kernels/packing.h"

namespace {

// The most vectors of a panel whose sums fit in registers for this many rows, beside a row of
// weights and an input.
constexpr int vectors_for(int rows, int sums) {
  constexpr int kRegisters = kAccumulators > 16 ? 32 : 16;
  int vectors = kPanel / kLanes;
  while (vectors > 2 && (vectors * rows > sums || vectors * (rows + 1) >= kRegisters)) vectors /= 2;
  return vectors;
}

// Adds the groups from `first` to `end` of a block, for some of a panel's outputs.
template <class Weights, int Rows, int Vectors, Sweep Which>
FORETELL_INLINE void add_groups(Block<Which> block, int first, int end, int column,
                                const typename Weights::Input* inputs, float* sums,
                                Prefetcher& prefetcher) {
  Floats held[Rows][Vectors];
  FORETELL_EACH(r, Rows) {
    FORETELL_EACH(v, Vectors) held[r][v] = load<Floats>(sums + r * kPanel + column + v * kLanes);
  }
  int group = first;
  do {  // never empty, and a loop that might be makes the compiler copy the sums to the stack
    Weights::accumulate(held, block, column, inputs, group, prefetcher);
  } while (++group < end);
  FORETELL_EACH(r, Rows) {
    FORETELL_EACH(v, Vectors) store(sums + r * kPanel + column + v * kLanes, held[r][v]);
  }
}

template <class Weights>
constexpr bool kTakesWholeBlocks = false;
template <Format Kind>
constexpr bool kTakesWholeBlocks<BlockScaled<Kind>> = true;

// Adds one block of a panel, for a few rows, to sums[Rows][kPanel].
template <class Weights, int Rows, Sweep Which>
__attribute__((noinline)) void sweep(Block<Which> block, int groups,
                                     const typename Weights::Input* inputs, float* sums,
                                     const Pacing& pacing, uintptr_t next) {
  constexpr int kVectors = vectors_for(Rows, Weights::kSums), kWidth = kVectors * kLanes;
  // The first columns run through a strip ahead of the pace. A short one keeps that lead small.
  constexpr bool kWhole = kTakesWholeBlocks<Weights> || kWidth == kPanel;
  constexpr int kStrip = kWhole ? kBlockGroups : parts(4096, Weights::kBytes);  // groups
  Prefetcher prefetcher(pacing, next + kStrip * Weights::kBytes * (kPanel - kWidth) / kPanel);
  int first = 0;
  do {
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kWidth) {
      if constexpr (kTakesWholeBlocks<Weights>) {
        Weights::template add_block<Rows, kVectors>(block, groups, column, inputs, sums,
                                                    prefetcher);
      } else {
        add_groups<Weights, Rows, kVectors>(block, first, least(groups, first + kStrip), column,
                                            inputs, sums, prefetcher);
      }
    }
  } while (!kWhole && (first += kStrip) < groups);
}

// Rows in sweeps of nearly equal size. Of several sweeps, each has half the most rows or more.
struct Sweeps {
  Sweeps(int rows, int most_rows)
      : count(parts(rows, most_rows)), fewest(rows / count), larger(rows % count) {}

  int rows(int sweep) const { return fewest + (sweep < larger); }

  int count, fewest, larger;
};

// Sweeps one block for all the rows, and meanwhile asks for the memory that follows it.
template <class Weights>
FORETELL_INLINE void multiply_block(Weights, const uint8_t* packed, int groups,
                                    const typename Weights::Input* inputs, float* sums,
                                    Sweeps sweeps, const Pacing& pacing) {
  constexpr int kMostRows = Weights::kSums / 2;
  alignas(64) uint32_t unpacked[most(1, kBlockGroups * Weights::kUnpackedWords * kPanel)];
  // The first sweep reads a whole block in its share of the time, so the rest must be here already.
  size_t bytes = Weights::block_bytes(packed, groups), share = pacing.share(bytes);
  uintptr_t next = uintptr_t(packed) + bytes - share;
  for (int index = 0; index < sweeps.count; ++index, next += share) {
    auto run = [&](auto block, auto fewest) FORETELL_ALWAYS {
      with_constant<kMostRows, fewest.value>(sweeps.rows(index), [&](auto rows) FORETELL_ALWAYS {
        sweep<Weights, rows.value>(block, groups, inputs, sums, pacing, next);
        inputs += rows.value, sums += rows.value * kPanel;
      });
    };
    if (!Weights::kUnpackedWords || sweeps.count == 1) {
      run(Block<Sweep::only>{packed, unpacked}, Constant<1>{});
    } else if constexpr (Weights::kUnpackedWords) {
      if (index == 0) run(Block<Sweep::first>{packed, unpacked}, Constant<kMostRows / 2 + 1>{});
      else run(Block<Sweep::later>{packed, unpacked}, Constant<kMostRows / 2>{});
    }
  }
}

// A codebook format's block is decoded once, and then swept.
template <Format Kind>
FORETELL_INLINE void multiply_block(Coded<Kind> weights, const uint8_t* packed, int groups,
                                    const Decoded::Input* inputs, float* sums, Sweeps sweeps,
                                    Pacing pacing) {
  alignas(64) uint32_t unpacked[kBlockGroups * Decoded::kUnpackedWords * kPanel];
  pacing.pace = Pacing::kFine;  // only the decoding reads memory
  weights.decode(packed, unpacked, Prefetcher(pacing, uintptr_t(packed)));
  for (int index = 0; index < sweeps.count; ++index) {
    with_constant<kIntegerRows>(sweeps.rows(index), [&](auto rows) FORETELL_ALWAYS {
      Block<Sweep::later> block{packed, unpacked};
      sweep<Decoded, rows.value>(block, groups, inputs, sums, pacing, uintptr_t(packed));
      inputs += rows.value, sums += rows.value * kPanel;
    });
  }
}

// A prompt's outputs outgrow the caches, and the processor cannot foresee writes so far apart.
FORETELL_INLINE void prefetch_outputs(const Product& product, int row, int panel) {
  const float* out = product.out + row * product.stride + panel * kPanel;
  FORETELL_EACH(line, kPanel / 16) __builtin_prefetch(out + 16 * line, 0, 2);
}

void write_panel(const Product& product, int panel, const float* sums) {
  for (int row = 0; row < product.rows; ++row) {
    FORETELL_EACH(v, kPanel / kLanes) {
      int column = panel * kPanel + v * kLanes, count = product.outputs - column;
      float* out = product.out + row * product.stride + column;
      Floats values = load<Floats>(sums + row * kPanel + v * kLanes) * product.scale;
      if (product.bias) values += load_some(product.bias + column, count);
      if (product.add) values += load_some(out, count);
      store_some(out, count, values);
    }
  }
}

void multiply(const Product& product, int panel, float* sums) {
  memset(sums, 0, sizeof(float) * product.rows * kPanel);
  auto add_blocks = [&](auto weights) {
    using Weights = decltype(weights);
    auto* inputs = reinterpret_cast<const typename Weights::Input*>(product.encoded);
    const uint8_t* block = product.panels[panel];
    Sweeps sweeps(product.rows, Weights::kSums / 2);
    Pacing pacing(product.prefetch, sweeps.count);
    int row = 0, rows_a_block = parts(product.rows, parts(product.inputs, kBlock));
    for (int left = parts(product.inputs, kGroup); left > 0; left -= kBlockGroups) {
      for (int end = least(product.rows, row + rows_a_block); row < end; ++row) {
        prefetch_outputs(product, row, panel);
      }
      int groups = least(left, kBlockGroups);
      multiply_block(weights, block, groups, inputs, sums, sweeps, pacing);
      block += Weights::block_bytes(block, groups);
      inputs += product.rows;
    }
  };
  if (product.format == Format::compact) add_blocks(Compact{});
  else with_format(product.format, add_blocks, product.codebook);
  write_panel(product, panel, sums);
}

// Adds one block of each of two bf16 panels, a group of each by turns.
template <int Rows>
__attribute__((noinline)) void sweep_pair(const uint8_t* const (&blocks)[2], int groups,
                                          const Bf16::Input* inputs, float* sums,
                                          const Pacing& pacing) {
  constexpr int kVectors = vectors_for(Rows, Bf16::kSums), kWidth = kVectors * kLanes;
  constexpr int kLead = Bf16::kBytes * (kPanel - kWidth) / kPanel;
  Prefetcher prefetchers[] = {{pacing, uintptr_t(blocks[0]) + kLead},
                              {pacing, uintptr_t(blocks[1]) + kLead}};
  for (int group = 0; group < groups; ++group) {
    FORETELL_EACH(own, 2) {
      for (int column = 0; column < kPanel; column += kWidth) {
        add_groups<Bf16, Rows, kVectors>(Block<Sweep::only>{blocks[own], nullptr}, group, group + 1,
                                         column, inputs, sums + own * Rows * kPanel,
                                         prefetchers[own]);
      }
    }
  }
}

void multiply_pair(const Product& product, int first, int second, float* sums) {
  memset(sums, 0, sizeof(float) * 2 * product.rows * kPanel);
  auto* inputs = reinterpret_cast<const Bf16::Input*>(product.encoded);
  const uint8_t* blocks[] = {product.panels[first], product.panels[second]};
  Pacing pacing(product.prefetch, 1);
  for (int left = parts(product.inputs, kGroup); left > 0; left -= kBlockGroups) {
    int groups = least(left, kBlockGroups);
    with_constant<most(kPairedRows, 1)>(product.rows, [&](auto rows) {
      sweep_pair<rows.value>(blocks, groups, inputs, sums, pacing);
    });
    for (auto& block : blocks) block += Bf16::block_bytes(block, groups);
    inputs += product.rows;
  }
  write_panel(product, first, sums);
  write_panel(product, second, sums + product.rows * kPanel);
}

uint32_t read(const uint8_t* bytes, size_t count, int streams, Prefetch ahead) {
  size_t span = count / streams / 256 * 256;
  auto from = [&](int stream) { return Prefetcher({ahead, 1}, uintptr_t(bytes + stream * span)); };
  Prefetcher prefetchers[] = {from(0), from(1), from(2), from(3)};
  Words sums = {};
  for (size_t at = 0; at < span; at += 256) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* lines = bytes + stream * span + at;
      prefetchers[stream].consumed<256>();
      FORETELL_EACH(v, 64 / kLanes) sums ^= load<Words>(lines + v * sizeof(Words));
    }
  }
  return total(sums);
}

double spin(int steps) {
  volatile float unknown = 1e-3f;
  Floats sums[kAccumulators], factor = splat(unknown);
  FORETELL_EACH(i, kAccumulators) sums[i] = splat(unknown);
  for (int step = 0; step < steps; ++step) {
#ifdef FORETELL_DOTS_BF16
    FORETELL_EACH(i, kAccumulators) sums[i] = dot_bf16(sums[i], Words(factor), Words(factor));
#else
    FORETELL_EACH(i, kAccumulators) sums[i] = multiply_add(factor, sums[i], factor);
#endif
  }
  FORETELL_EACH(i, kAccumulators) unknown = total(sums[i]);
  return double(steps) * kAccumulators * kLanes * sizeof(float) / sizeof(Bf16::Input::values[0]);
}

}  // namespace
