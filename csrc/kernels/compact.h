// bf16 held losslessly in about 12 bits a weight, and unpacked in registers. It gives the very bits
// that Bf16 gives, from a fifth less memory traffic.
//
// A weight's high byte is its sign and all but the last bit of its exponent. Within a group that
// byte nearly always takes one of 16 values, so four bits name it. A group with a weight outside
// that range stays as it was.
#pragma once

#include "kernels/formats.h"

#ifdef FORETELL_COMPACTS

namespace {

struct Compact {
  using Input = Bf16::Input;
  static constexpr int kSums = Bf16::kSums, kUnpackedWords = 0;
  static constexpr int kPairBytes = 3 * sizeof(Words);    // two steps' low bytes, and their nibbles
  static constexpr int kBytes = kGroup / 4 * kPairBytes;  // of a group that fits

  // Starts each block.
  struct alignas(64) Header {
    uint16_t offsets[kBlockGroups + 1];  // of each group, and of the block's end
    uint8_t bases[kBlockGroups];         // the high byte that the nibble 0 stands for
  };

  static size_t block_bytes(const uint8_t* block, int groups) {
    return reinterpret_cast<const Header*>(block)->offsets[groups];
  }

  // The base of a group of Bf16, or -1 if it does not fit.
  static int base_of(const uint8_t* group) {
    const uint16_t* weights = reinterpret_cast<const uint16_t*>(group);
    uint16_t low = 0x7fff, high = 0;
    for (int i = 0; i < kGroup * kPanel; ++i) {
      uint16_t size = weights[i] & 0x7fff;
      low = size < low ? size : low;
      high = size > high ? size : high;
    }
    return (high >> 8) - (low >> 8) < 8 ? least(low >> 8, 0x78) : -1;
  }

  // Lays bytes out so that `interleave` puts them back in order.
  static void shrink(const uint8_t* group, uint8_t base, uint8_t* out) {
    for (int step = 0; step < kGroup / 2; ++step) {
      const uint8_t* pairs = group + word_at(step, 0);
      Words lows, highs;
      deinterleave(load<Words>(pairs), load<Words>(pairs + sizeof(Words)), lows, highs);
      Words nibbles = ((highs & 0x7f7f7f7fu) - base * 0x01010101u) | (highs >> 4 & 0x08080808u);
      uint8_t* pair = out + step / 2 * kPairBytes;
      store(pair + (1 + step % 2) * sizeof(Words), lows);
      store(pair, step % 2 ? load<Words>(pair) | nibbles << 4 : nibbles);
    }
  }

  template <int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], Block<Sweep::only> block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    const Header& header = *reinterpret_cast<const Header*>(block.packed);
    const uint8_t* group = block.packed + header.offsets[index];
    if (header.offsets[index + 1] - header.offsets[index] != kBytes) {
      return Bf16::add_group(sums, group, column, inputs, index, prefetcher);
    }
    Words table = Words{0x03020100, 0x07060504, 0x83828180, 0x87868584, 0x03020100, 0x07060504,
                        0x83828180, 0x87868584, 0x03020100, 0x07060504, 0x83828180, 0x87868584,
                        0x03020100, 0x07060504, 0x83828180, 0x87868584} +
                  header.bases[index] * 0x01010101u;
    paced<kGroup / 4, kPairBytes>(prefetcher, [&](int quad) FORETELL_ALWAYS {
      const uint8_t* pair = group + quad * kPairBytes;
      FORETELL_EACH(step, 2) {
        Words weights[Vectors], highs = look_up(table, load<Words>(pair) >> 4 * step);
        interleave(load<Words>(pair + (1 + step) * sizeof(Words)), highs, weights[0], weights[1]);
        Bf16::add_pairs(sums, weights, inputs, index * kGroup + 4 * quad + 2 * step);
      }
    });
  }
};

size_t compact(const uint8_t* panel, int inputs, uint8_t* out) {
  size_t size = 0;
  for (int left = parts(inputs, kGroup); left > 0; left -= kBlockGroups) {
    Compact::Header header = {{sizeof header}, {}};
    int groups = least(left, kBlockGroups);
    for (int index = 0; index < groups; ++index, panel += Bf16::kBytes) {
      int base = Compact::base_of(panel), at = header.offsets[index];
      header.bases[index] = base;
      header.offsets[index + 1] = at + (base < 0 ? Bf16::kBytes : Compact::kBytes);
      if (out && base < 0) memcpy(out + size + at, panel, Bf16::kBytes);
      if (out && base >= 0) Compact::shrink(panel, base, out + size + at);
    }
    if (out) memcpy(out + size, &header, sizeof header);
    size += header.offsets[groups];
  }
  return size;
}

}  // namespace

#else

namespace {

// With narrower vectors or no bf16 product, unpacking would cost more time than it saves.
using Compact = Bf16;
constexpr decltype(Kernels::compact) compact = nullptr;

}  // namespace

#endif
