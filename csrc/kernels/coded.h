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
    if constexpr (!kCoding.high_bits) return write_words(group, group, words);
    uint16_t indices[kCoding.indices * kPanel];
    FORETELL_EACH(own, kCoding.indices) {
      const uint8_t *low = group + low_bytes_at(own), *high = group + high_bits_at(kCoding, own);
      _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; ++column) {
        uint8_t top = high[column] >> high_shift(kCoding, own) & ((1 << kCoding.high_bits) - 1);
        indices[own * kPanel + column] = uint16_t(top << 8 | low[column]);
      }
    }
    write_words(group, indices, words);
  }

  template <class Index>
  FORETELL_INLINE void write_words(const uint8_t* group, const Index* indices,
                                   uint32_t* words) const {
    constexpr int kQuads = 8 / kCoding.indices;  // in an entry
    const Codebook& book = *codebook;
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kLanes) {
      Words signs = kCoding.signs ? load<Words>(group + signs_at(kCoding) + 4 * column) : Words{};
      FORETELL_EACH(own, kCoding.indices) {
        Words entries = gather(book.entries, indices + own * kPanel + column);
        FORETELL_EACH(half, kQuads) {
          int quad = own * kQuads + half;
          Words codes = half ? high_nibbles(entries) : entries;
          if (kQuads == 2 && !half) codes &= 0x0f0f0f0fu;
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
