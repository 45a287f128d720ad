// The codebook formats. Each decodes a block into what a K-quant's first sweep would keep of it, so
// all of them share one set of sweeps.
#pragma once

#include "codings.h"
#include "kernels/quantized.h"

namespace {

using Decoded = BlockScaled<Format::iq1>;

// One load for each lane. A gather instruction is slower on AMD's processors, and on those of
// Intel's that are patched against Downfall.
template <class Index>
FORETELL_INLINE Words gather(const uint32_t* table, const Index* indices) {
  Words words;
  FORETELL_EACH(lane, kLanes) words[lane] = table[indices[lane]];
  return words;
}

template <Format Kind>
struct Coded : Sized<group_bytes(coding_of(Kind)), kCodedHeaderBytes> {
  static constexpr Format kFormat = Kind;
  static constexpr Coding kCoding = coding_of(Kind);
  static constexpr int kEntries = 256 << kCoding.high_bits;
  static constexpr int kSums = Decoded::kSums, kUnpackedWords = Decoded::kUnpackedWords;
  using Input = Decoded::Input;

  const Codebook* codebook;

  void unpack(const uint8_t* block, int index, int column, float* out) const {
    uint32_t words[kUnpackedWords][kPanel];
    decode_group(block, index, words[0]);
    float unit = Decoded::units(block, 0, column / kLanes * kLanes)[column % kLanes];
    for (int k = 0; k < kGroup; ++k) {
      int level = uint8_t(words[k / 4][column] >> k % 4 * 8) - Codebook::kMiddle;
      out[k] = unit * uint8_t(words[Decoded::kWords + k / 16][column]) * level;
    }
  }

  void decode(const uint8_t* block, uint32_t* unpacked, Prefetcher prefetcher) const {
    for (int index = 0; index < kBlockGroups; ++index) {
      prefetcher.consumed<Coded::kBytes + kCodedHeaderBytes / kBlockGroups>();
      decode_group(block, index, unpacked + index * kUnpackedWords * kPanel);
    }
  }

  __attribute__((noinline)) void decode_group(const uint8_t* __restrict block, int index,
                                              uint32_t* __restrict words) const {
    const uint8_t* group = block + kCodedHeaderBytes + index * Coded::kBytes;
#ifdef FORETELL_LOOKS_UP_SHORTS
    if constexpr (kEntries <= Codebook::kMostFolded) return decode_folded(group, words);
#endif
    auto write_from = [&](auto* indices) FORETELL_ALWAYS {
      write_words(group, words,
                  [&](int at) FORETELL_ALWAYS { return gather(codebook->entries, indices + at); });
    };
    if constexpr (!kCoding.high_bits) return write_from(group);
    uint16_t indices[kCoding.indices * kPanel];
    FORETELL_EACH(own, kCoding.indices) {
      const uint8_t *low = group + low_bytes_at(own), *high = group + high_bits_at(kCoding, own);
      _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; ++column) {
        uint8_t top = high[column] >> high_shift(kCoding, own) & ((1 << kCoding.high_bits) - 1);
        indices[own * kPanel + column] = uint16_t(top << 8 | low[column]);
      }
    }
    write_from(indices);
  }

#ifdef FORETELL_LOOKS_UP_SHORTS
  // Permuting a whole codebook of 16-bit entries is faster than a load for each lane.
  FORETELL_INLINE void decode_folded(const uint8_t* group, uint32_t* words) const {
    static_assert(sizeof(WideShorts) == sizeof(uint16_t[kPanel]));
    uint16_t folded[kCoding.indices * kPanel];
    FORETELL_EACH(own, kCoding.indices) {
      WideShorts high = shorts_from_bytes(group + high_bits_at(kCoding, own));
      WideShorts indices = shorts_from_bytes(group + low_bytes_at(own));
      if (kCoding.high_bits) indices |= high >> high_shift(kCoding, own) << 8;
      store(folded + own * kPanel, look_up_shorts<kEntries>(codebook->folded, indices));
    }
    write_words(group, words, [&](int at) FORETELL_ALWAYS {
      Words entries = from_shorts(folded + at);
      return (entries | entries << 12) & 0x0f0f0f0fu;
    });
  }
#endif

  template <class Entries>
  FORETELL_INLINE void write_words(const uint8_t* group, uint32_t* words,
                                   Entries entries_at) const {
    constexpr int kQuads = 8 / kCoding.indices;  // in an entry
    const Codebook& book = *codebook;
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kLanes) {
      Words signs = kCoding.signs ? load<Words>(group + signs_at(kCoding) + 4 * column) : Words{};
      FORETELL_EACH(own, kCoding.indices) {
        Words entries = entries_at(own * kPanel + column);
        FORETELL_EACH(half, kQuads) {
          int quad = own * kQuads + half;
          Words codes = entries >> half * kCoding.code_bits;
          if (kQuads == 2) codes &= 0x01010101u * ((1 << kCoding.code_bits) - 1);
          codes |= moved(signs, quad, 3) & 0x08080808u;
          store(words + quad * kPanel + column, look_up_nibbles(book.levels, codes));
        }
      }
      Ints scales = from_bytes(group + scales_at(kCoding) + column);
      FORETELL_EACH(span, 2) {
        store(words + (Decoded::kWords + span) * kPanel + column,
              as_scales((scales >> 4 * span & 15) * 2 + 1));
      }
    }
  }
};

}  // namespace
