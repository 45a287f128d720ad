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
template <class Weights, int Rows, int Vectors>
FORETELL_INLINE void add_groups(const uint8_t* block, int first, int end, int column,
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

// Adds one block of a panel, for a few rows, to sums[Rows][kPanel].
template <class Weights, int Rows>
__attribute__((noinline)) void sweep(const uint8_t* block, int groups,
                                     const typename Weights::Input* inputs, float* sums,
                                     Prefetcher prefetcher) {
  constexpr int kVectors = vectors_for(Rows, Weights::kSums), kWidth = kVectors * kLanes;
  if constexpr (kWidth == kPanel) {
    add_groups<Weights, Rows, kVectors>(block, 0, groups, 0, inputs, sums, prefetcher);
  } else {
    // The first columns run through a strip ahead of the pace. A short one keeps that lead small.
    constexpr int kStrip = parts(4096, Weights::kBytes);  // groups
    prefetcher.address += kStrip * Weights::kBytes * (kPanel - kWidth) / kPanel;
    for (int first = 0; first < groups; first += kStrip) {
      for (int column = 0; column < kPanel; column += kWidth) {
        add_groups<Weights, Rows, kVectors>(block, first, least(groups, first + kStrip), column,
                                            inputs, sums, prefetcher);
      }
    }
  }
}

// Sweeps one block for all the rows, and meanwhile asks for the memory that follows it.
template <class Weights>
FORETELL_INLINE void multiply_block(const uint8_t* block, int groups,
                                    const typename Weights::Input* inputs, int rows, float* sums) {
  constexpr int kMostRows = Weights::kSums / 2;
  int sweeps = parts(rows, kMostRows);
  size_t share = Weights::block_bytes(block, groups) / sweeps;
  // The first sweep reads a whole block in its share of the time, so the rest must be here already.
  size_t ahead = kPrefetchBytes + (sweeps - 1) * share;
  for (int left = sweeps, row = 0; left; --left, ahead += share) {
    int count = parts(rows - row, left);
    with_constant<kMostRows>(count, [&](auto constant) {
      sweep<Weights, constant.value>(block, groups, inputs + row, sums + row * kPanel,
                                     Prefetcher(block, ahead, sweeps));
    });
    row += count;
  }
}

void write_panel(const Product& product, int panel, const float* sums) {
  for (int row = 0; row < product.rows; ++row) {
    FORETELL_EACH(v, kPanel / kLanes) {
      int column = panel * kPanel + v * kLanes, count = product.outputs - column;
      float* out = product.out + row * product.stride + column;
      Floats values = load<Floats>(sums + row * kPanel + v * kLanes);
      if (product.bias) values += load_some(product.bias + column, count);
      if (product.add) values += load_some(out, count);
      store_some(out, count, values);
    }
  }
}

// Adds one block of each of two bf16 panels, a group of each by turns.
template <int Rows>
__attribute__((noinline)) void sweep_two(const uint8_t* const (&blocks)[2], int groups,
                                         const Bf16::Input* inputs, float* sums) {
  constexpr int kVectors = vectors_for(Rows, Bf16::kSums), kWidth = kVectors * kLanes;
  constexpr int kAhead = kPrefetchBytes + Bf16::kBytes * (kPanel - kWidth) / kPanel;
  Prefetcher prefetchers[] = {{blocks[0], kAhead, 1}, {blocks[1], kAhead, 1}};
  for (int group = 0; group < groups; ++group) {
    FORETELL_EACH(own, 2) {
      for (int column = 0; column < kPanel; column += kWidth) {
        add_groups<Bf16, Rows, kVectors>(blocks[own], group, group + 1, column, inputs,
                                         sums + own * Rows * kPanel, prefetchers[own]);
      }
    }
  }
}

void multiply_two(const Product& product, int first, int second, float* sums) {
  memset(sums, 0, sizeof(float) * 2 * product.rows * kPanel);
  auto* inputs = reinterpret_cast<const Bf16::Input*>(product.encoded);
  const uint8_t* blocks[] = {product.panels[first], product.panels[second]};
  for (int left = parts(product.inputs, kGroup); left > 0; left -= kBlockGroups) {
    int groups = least(left, kBlockGroups);
    with_constant<most(kTwoStreamRows, 1)>(
        product.rows, [&](auto rows) { sweep_two<rows.value>(blocks, groups, inputs, sums); });
    for (auto& block : blocks) block += Bf16::block_bytes(block, groups);
    inputs += product.rows;
  }
  write_panel(product, first, sums);
  write_panel(product, second, sums + product.rows * kPanel);
}

void multiply_one(const Product& product, int panel, float* sums) {
  memset(sums, 0, sizeof(float) * product.rows * kPanel);
  auto add_blocks = [&](auto weights) {
    using Weights = decltype(weights);
    auto* inputs = reinterpret_cast<const typename Weights::Input*>(product.encoded);
    const uint8_t* block = product.panels[panel];
    for (int left = parts(product.inputs, kGroup); left > 0; left -= kBlockGroups) {
      int groups = least(left, kBlockGroups);
      multiply_block<Weights>(block, groups, inputs, product.rows, sums);
      block += Weights::block_bytes(block, groups);
      inputs += product.rows;
    }
  };
  if (product.format == Format::compact) add_blocks(Compact{});
  else with_format(product.format, add_blocks);
  write_panel(product, panel, sums);
}

// A task is one panel or, where two streams read memory faster than one, a panel from each half.
int tasks(const Product& product) {
  bool paired = product.format == Format::bf16 && product.rows <= kTwoStreamRows;
  return parts(parts(product.outputs, kPanel), paired ? 2 : 1);
}

void multiply(const Product& product, int task, float* sums) {
  int second = task + tasks(product);
  if (second * kPanel < product.outputs) multiply_two(product, task, second, sums);
  else multiply_one(product, task, sums);
}

uint32_t read(const uint8_t* bytes, size_t count, int streams) {
  size_t span = count / streams / 128 * 128;
  Words sums = {};
  for (size_t at = 0; at < span; at += 128) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* lines = bytes + stream * span + at;
      Prefetcher(lines, kPrefetchBytes, 1).consumed<128>();
      FORETELL_EACH(v, 32 / kLanes) sums ^= load<Words>(lines + v * sizeof(Words));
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
