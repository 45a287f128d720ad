// Readers of one block of each of GGUF's quantized types.
#pragma once

#include <cstring>

#include "kernels.h"

namespace foretell {
namespace {

// One row's block, in the order of its inputs.
struct Block {
  uint8_t levels[kBlock];
  uint16_t scale = 0, minimum = 0;  // f16
  int8_t scales[16], minimums[8];   // of each span, where they are bytes
};

// The same for a codebook's type.
struct CodedBlock {
  uint16_t unit;  // f16
  uint16_t indices[kBlock / 4];
  uint8_t signs[kBlock / 8];        // a bit for each input
  uint8_t scales[kBlock / kGroup];  // a nibble for each span
};

constexpr uint16_t kNotFinite = 0x7c00;  // f16's exponent

template <class Item>
Item read(const uint8_t* from) {
  Item item;
  std::memcpy(&item, from, sizeof item);
  return item;
}

// The low halves of `Count` bytes, and then the high halves.
template <int Count>
void split_nibbles(const uint8_t* __restrict bytes, uint8_t* __restrict levels) {
  for (int i = 0; i < Count; ++i) {
    levels[i] = bytes[i] & 15;
    levels[Count + i] = bytes[i] >> 4;
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: a scale, perhaps a number to add, perhaps fifth bits, nibbles.
template <bool Offset, bool FifthBits>
void read_small(const uint8_t* from, Block& block) {
  block.scale = read<uint16_t>(from);
  if (Offset) block.minimum = read<uint16_t>(from + 2) ^ 0x8000;
  from += Offset ? 4 : 2;
  split_nibbles<16>(from + 4 * FifthBits, block.levels);
  for (int i = 0; FifthBits && i < 32; ++i) block.levels[i] |= (from[i / 8] >> i % 8 & 1) << 4;
}

void read_q8_0(const uint8_t* from, Block& block) {
  block.scale = read<uint16_t>(from);
  std::memcpy(block.levels, from + 2, 32);
}

// Q4_K and Q5_K. Twelve bytes hold eight scales and eight minimums of six bits.
template <bool FifthBits>
void read_k(const uint8_t* __restrict from, Block& __restrict block) {
  block.scale = read<uint16_t>(from);
  block.minimum = read<uint16_t>(from + 2);
  const uint8_t *packed = from + 4, *high = from + 16, *low = high + 32 * FifthBits;
  for (int i = 0; i < 4; ++i) {
    block.scales[i] = packed[i] & 63;
    block.minimums[i] = packed[4 + i] & 63;
    block.scales[4 + i] = (packed[8 + i] & 15) | (packed[i] >> 6) << 4;
    block.minimums[4 + i] = packed[8 + i] >> 4 | (packed[4 + i] >> 6) << 4;
    split_nibbles<32>(low + 32 * i, block.levels + 64 * i);
  }
  for (int group = 0; FifthBits && group < 8; ++group) {
    for (int i = 0; i < 32; ++i) block.levels[32 * group + i] |= (high[i] >> group & 1) << 4;
  }
}

void read_q6_k(const uint8_t* __restrict from, Block& __restrict block) {
  for (int half = 0; half < 2; ++half)
    split_nibbles<64>(from + 64 * half, block.levels + 128 * half);
  _Pragma("GCC unroll 8") for (int group = 0; group < 8; ++group) {
    const uint8_t* high = from + 128 + group / 4 * 32;
    for (int i = 0; i < 32; ++i)
      block.levels[32 * group + i] |= (high[i] >> group % 4 * 2 & 3) << 4;
  }
  std::memcpy(block.scales, from + 192, 16);
  block.scale = read<uint16_t>(from + 208);
}

void read_iq4_xs(const uint8_t* from, Block& block) {
  block.scale = read<uint16_t>(from);
  for (int group = 0; group < 8; ++group) {
    int low = from[4 + group / 2] >> group % 2 * 4 & 15;
    int high = read<uint16_t>(from + 2) >> 2 * group & 3;
    block.scales[group] = int8_t((low | high << 4) - 32);
    split_nibbles<16>(from + 8 + 16 * group, block.levels + 32 * group);
  }
}

// Q2_K and Q3_K: each of 64 bytes has the low two bits of four levels.
void read_low_pairs(const uint8_t* __restrict bytes, uint8_t* __restrict levels) {
  _Pragma("GCC unroll 8") for (int group = 0; group < 8; ++group) {
    for (int i = 0; i < 32; ++i)
      levels[32 * group + i] = bytes[group / 4 * 32 + i] >> group % 4 * 2 & 3;
  }
}

void read_q2_k(const uint8_t* from, Block& block) {
  std::memcpy(block.scales, from, 16);
  read_low_pairs(from + 16, block.levels);
  block.scale = read<uint16_t>(from + 80);
  block.minimum = read<uint16_t>(from + 82);
}

void read_q3_k(const uint8_t* __restrict from, Block& __restrict block) {
  read_low_pairs(from + 32, block.levels);
  _Pragma("GCC unroll 8") for (int group = 0; group < 8; ++group) {
    for (int i = 0; i < 32; ++i) block.levels[32 * group + i] |= (from[i] >> group & 1) << 2;
  }
  for (int span = 0; span < 16; ++span) {
    int low = from[96 + span % 8] >> span / 8 * 4 & 15;
    int high = from[104 + span % 4] >> span / 4 * 2 & 3;
    block.scales[span] = int8_t((low | high << 4) - 32);
  }
  block.scale = read<uint16_t>(from + 108);
}

void read_mxfp4(const uint8_t* from, Block& block) {
  block.scales[0] = int8_t(from[0]);
  if (from[0] == 0xff) block.scale = kNotFinite;
  split_nibbles<16>(from + 1, block.levels);
}

void read_nvfp4(const uint8_t* from, Block& block) {
  for (int span = 0; span < 4; ++span) {
    block.scales[span] = from[span] & 0x7f;
    if (block.scales[span] == 0x7f) block.scale = kNotFinite;
    split_nibbles<8>(from + 4 + 8 * span, block.levels + 16 * span);
  }
}

// Where seven signs are stored, the eighth makes their number even.
uint8_t with_parity(uint32_t bits) { return (bits & 127) | __builtin_parity(bits & 127) << 7; }

// IQ2_XXS and IQ3_XXS have a word for each group, of four times seven signs and a scale.
void read_signs_and_scale(uint32_t word, int group, CodedBlock& block) {
  for (int i = 0; i < 4; ++i) block.signs[4 * group + i] = with_parity(word >> 7 * i);
  block.scales[group] = (word >> 28) * 0x11;
}

void read_iq2_xxs(const uint8_t* from, CodedBlock& block) {
  block.unit = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i) block.indices[i] = from[2 + i / 4 * 8 + i % 4];
  for (int g = 0; g < 8; ++g) read_signs_and_scale(read<uint32_t>(from + 6 + 8 * g), g, block);
}

void read_iq2_xs(const uint8_t* from, CodedBlock& block) {
  block.unit = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i) {
    block.indices[i] = read<uint16_t>(from + 2 + 2 * i) & 511;
    block.signs[i] = with_parity(from[3 + 2 * i] >> 1);
  }
  std::memcpy(block.scales, from + 66, 8);
}

void read_iq2_s(const uint8_t* from, CodedBlock& block) {
  block.unit = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i)
    block.indices[i] = from[2 + i] | (from[66 + i / 4] >> i % 4 * 2 & 3) << 8;
  std::memcpy(block.signs, from + 34, 32);
  std::memcpy(block.scales, from + 74, 8);
}

void read_iq3_xxs(const uint8_t* from, CodedBlock& block) {
  block.unit = read<uint16_t>(from);
  for (int i = 0; i < 64; ++i) block.indices[i] = from[2 + i];
  for (int g = 0; g < 8; ++g) read_signs_and_scale(read<uint32_t>(from + 66 + 4 * g), g, block);
}

void read_iq3_s(const uint8_t* from, CodedBlock& block) {
  block.unit = read<uint16_t>(from);
  for (int i = 0; i < 64; ++i)
    block.indices[i] = from[2 + i] | (from[66 + i / 8] >> i % 8 & 1) << 8;
  std::memcpy(block.signs, from + 74, 32);
  for (int g = 0; g < 8; ++g) block.scales[g] = (from[106 + g / 2] >> g % 2 * 4 & 15) * 0x11;
}

// IQ1's entries are shifted up or down by an eighth. Which way is an index's twelfth bit here.
void read_iq1_s(const uint8_t* from, CodedBlock& block) {
  block.unit = read<uint16_t>(from);
  for (int i = 0; i < 32; ++i) {
    uint16_t high = read<uint16_t>(from + 34 + i / 4 * 2);
    block.indices[i] = from[2 + i] | (high >> i % 4 * 3 & 7) << 8 | high >> 15 << 11;
    block.scales[i / 4] = (high >> 12 & 7) * 0x11;
  }
}

// Its unit is in the top nibbles of the four numbers that hold its scales.
void read_iq1_m(const uint8_t* from, CodedBlock& block) {
  for (int i = 0; i < 32; ++i)
    block.indices[i] = from[i] | (from[32 + i / 2] >> i % 2 * 4 & 15) << 8;
  block.unit = 0;
  for (int group = 0; group < 8; ++group) {
    uint16_t packed = read<uint16_t>(from + 48 + group / 2 * 2);
    int both = packed >> group % 2 * 6;
    block.scales[group] = (both & 7) | (both >> 3 & 7) << 4;
    block.unit |= packed >> 12 << group / 2 * 4;
  }
}

}  // namespace
}  // namespace foretell
