#include "ggml.h"

#include <cstring>

namespace foretell {
namespace {

// One row's block, in the order of its inputs. Only K types use the arrays of scales.
struct Block {
  uint8_t levels[kBlock];
  uint16_t scale, minimum;  // f16
  int8_t scales[16], minimums[8];
};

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

template <Format To, int Bytes, void (*Read)(const uint8_t*, Block&)>
bool repack(const uint8_t* const* rows, int inputs, uint8_t* panel) {
  constexpr Layout kLayout = layout_of(To);
  constexpr int kGroups = kLayout.nested ? kBlock / kGroup : 1, kSpans = kGroup / kLayout.span;
  bool finite = true;
  for (int index = 0; index < inputs / (kGroups * kGroup); ++index) {
    uint8_t* groups = panel + header_bytes(kLayout);
    uint8_t* halves = kLayout.nested ? panel : groups + scale_at(kLayout, 0, 0);
    for (int column = 0; column < kPanel && rows[column]; ++column) {
      Block block;
      block.minimum = 0;
      Read(rows[column] + size_t(index) * Bytes, block);
      finite &= (block.scale & 0x7c00) != 0x7c00 && (block.minimum & 0x7c00) != 0x7c00;
      std::memcpy(halves + 2 * column, &block.scale, 2);
      if (kLayout.minimums) std::memcpy(halves + 2 * (kPanel + column), &block.minimum, 2);
      for (int g = 0; g < kGroups; ++g) {
        uint8_t* group = groups + g * group_bytes(kLayout);
        uint32_t quads[8];
        std::memcpy(quads, block.levels + g * kGroup, kGroup);
        store_levels(kLayout, quads, column, group);
        for (int span = 0; kLayout.nested && span < kSpans + kLayout.minimums; ++span) {
          group[scale_at(kLayout, span, column)] =
              span < kSpans ? block.scales[g * kSpans + span] : block.minimums[g];
        }
      }
    }
    panel = groups + kGroups * group_bytes(kLayout);
  }
  return finite;
}

template <Format To, int Bytes, void (*Read)(const uint8_t*, Block&)>
constexpr GgmlType kType = {To, layout_of(To).nested ? kBlock : kGroup, Bytes,
                            repack<To, Bytes, Read>};

}  // namespace

const GgmlType& ggml_type(Ggml type) {
  switch (type) {
    case Ggml::Q4_0: return kType<Format::int4, 18, read_small<false, false>>;
    case Ggml::Q4_1: return kType<Format::q5m, 20, read_small<true, false>>;
    case Ggml::Q5_0: return kType<Format::int5, 22, read_small<false, true>>;
    case Ggml::Q5_1: return kType<Format::q5m, 24, read_small<true, true>>;
    case Ggml::Q8_0: return kType<Format::int8, 34, read_q8_0>;
    case Ggml::Q4_K: return kType<Format::q4k, 144, read_k<false>>;
    case Ggml::Q5_K: return kType<Format::q5k, 176, read_k<true>>;
    case Ggml::Q6_K: return kType<Format::q6k, 210, read_q6_k>;
    case Ggml::IQ4_NL: return kType<Format::iq4, 18, read_small<false, false>>;
    default: return kType<Format::iq4k, 136, read_iq4_xs>;
  }
}

}  // namespace foretell
