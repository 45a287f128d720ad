#include "ggml.h"

#include "ggml_blocks.h"

namespace foretell {
namespace {

bool is_finite(uint16_t half) { return (half & kNotFinite) != kNotFinite; }

template <Format To, int Inputs, int Bytes, void (*Read)(const uint8_t*, Block&)>
bool repack(const uint8_t* const* rows, int inputs, uint8_t* panel) {
  constexpr Layout kLayout = layout_of(To);
  constexpr int kGroups = Inputs / kGroup, kSpans = kGroup / kLayout.span;
  constexpr bool kHasBytes = kLayout.scales != Scales::f16;
  bool finite = true;
  for (int index = 0; index < inputs / Inputs; ++index) {
    uint8_t* groups = panel + header_bytes(kLayout);
    uint8_t* halves = kHasBytes ? panel : groups + scale_at(kLayout, 0, 0);
    for (int column = 0; column < kPanel && rows[column]; ++column) {
      Block block;
      Read(rows[column] + size_t(index) * Bytes, block);
      finite &= is_finite(block.scale) && is_finite(block.minimum);
      if (is_nested(kLayout) || !kHasBytes) std::memcpy(halves + 2 * column, &block.scale, 2);
      if (kLayout.minimums) std::memcpy(halves + 2 * (kPanel + column), &block.minimum, 2);
      for (int g = 0; g < kGroups; ++g) {
        uint8_t* group = groups + g * group_bytes(kLayout);
        uint32_t quads[8];
        std::memcpy(quads, block.levels + g * kGroup, kGroup);
        store_levels(kLayout, quads, column, group);
        for (int span = 0; kHasBytes && span < kSpans; ++span) {
          group[scale_at(kLayout, span, column)] = block.scales[g * kSpans + span];
        }
        if (kLayout.minimums && kLayout.scales == Scales::bytes) {
          group[scale_at(kLayout, kSpans, column)] = block.minimums[g];
        }
      }
    }
    panel = groups + kGroups * group_bytes(kLayout);
  }
  return finite;
}

// From a bit for each of 32 inputs in order, to the order of codings.h.
uint32_t signs_by_quad(uint32_t signs) {
  uint32_t word = 0;
  for (int quad = 0; quad < 8; ++quad) {
    word |= ((signs >> 4 * quad & 15) * 0x00204081u & 0x01010101u) << quad;  // bit k to byte k
  }
  return word;
}

template <Format To, int Bytes, void (*Read)(const uint8_t*, CodedBlock&)>
bool repack_coded(const uint8_t* const* rows, int inputs, uint8_t* panel) {
  constexpr Coding kCoding = coding_of(To);
  constexpr int kGroups = kBlock / kGroup;
  bool finite = true;
  for (int index = 0; index < inputs / kBlock; ++index) {
    for (int column = 0; column < kPanel && rows[column]; ++column) {
      CodedBlock block;
      Read(rows[column] + size_t(index) * Bytes, block);
      finite &= is_finite(block.unit);
      std::memcpy(panel + 2 * column, &block.unit, 2);
      for (int g = 0; g < kGroups; ++g) {
        uint8_t* group = panel + kCodedHeaderBytes + g * group_bytes(kCoding);
        for (int i = 0; i < kCoding.indices; ++i) {
          uint16_t own = block.indices[g * kCoding.indices + i];
          group[low_bytes_at(i) + column] = uint8_t(own);
          if (kCoding.high_bits) {
            group[high_bits_at(kCoding, i) + column] |= own >> 8 << high_shift(kCoding, i);
          }
        }
        if constexpr (kCoding.signs) {
          uint32_t signs = signs_by_quad(read<uint32_t>(block.signs + 4 * g));
          std::memcpy(group + signs_at(kCoding) + 4 * column, &signs, 4);
        }
        group[scales_at(kCoding) + column] = block.scales[g];
      }
    }
    panel += kCodedHeaderBytes + kGroups * group_bytes(kCoding);
  }
  return finite;
}

template <Format To, int Inputs, int Bytes, auto Read>
GgmlType type(const char* name) {
  auto bits = [](int header, int group) { return 8.0 * (header + 8 * group) / (kPanel * kBlock); };
  if constexpr (is_coded(To)) {
    return {name,
            To,
            Inputs,
            Bytes,
            bits(kCodedHeaderBytes, group_bytes(coding_of(To))),
            repack_coded<To, Bytes, Read>};
  } else {
    return {name,
            To,
            Inputs,
            Bytes,
            bits(header_bytes(layout_of(To)), group_bytes(layout_of(To))),
            repack<To, Inputs, Bytes, Read>};
  }
}

}  // namespace

const std::vector<GgmlType>& ggml_types() {
  static const std::vector<GgmlType> types = {
      type<Format::int4, 32, 18, read_small<false, false>>("Q4_0"),
      type<Format::q5m, 32, 20, read_small<true, false>>("Q4_1"),
      type<Format::int5, 32, 22, read_small<false, true>>("Q5_0"),
      type<Format::q5m, 32, 24, read_small<true, true>>("Q5_1"),
      type<Format::int8, 32, 34, read_q8_0>("Q8_0"),
      type<Format::q4k, 256, 144, read_k<false>>("Q4_K"),
      type<Format::q5k, 256, 176, read_k<true>>("Q5_K"),
      type<Format::q6k, 256, 210, read_q6_k>("Q6_K"),
      type<Format::q2k, 256, 84, read_q2_k>("Q2_K"),
      type<Format::q3k, 256, 110, read_q3_k>("Q3_K"),
      type<Format::iq4, 32, 18, read_small<false, false>>("IQ4_NL"),
      type<Format::iq4k, 256, 136, read_iq4_xs>("IQ4_XS"),
      type<Format::mxfp4, 32, 17, read_mxfp4>("MXFP4"),
      type<Format::nvfp4, 64, 36, read_nvfp4>("NVFP4"),
      type<Format::iq1, 256, 50, read_iq1_s>("IQ1_S"),
      type<Format::iq1, 256, 56, read_iq1_m>("IQ1_M"),
      type<Format::iq2xxs, 256, 66, read_iq2_xxs>("IQ2_XXS"),
      type<Format::iq2, 256, 74, read_iq2_xs>("IQ2_XS"),
      type<Format::iq2, 256, 82, read_iq2_s>("IQ2_S"),
      type<Format::iq3xxs, 256, 98, read_iq3_xxs>("IQ3_XXS"),
      type<Format::iq3, 256, 110, read_iq3_s>("IQ3_S"),
  };
  return types;
}

}  // namespace foretell
