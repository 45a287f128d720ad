// Weights and inputs into the forms that the matrix product reads.
#pragma once

#include "kernels/coded.h"
#include "kernels/compact.h"
#include "kernels/rounding.h"

namespace {

template <class Body>
FORETELL_INLINE auto with_format(Format format, Body body, const Codebook* codebook = nullptr) {
  switch (format) {
    case Format::f32: return body(Plain<float>{});
    case Format::f16: return body(Plain<uint16_t>{});
    case Format::compact:  // packed and fed as bf16 is
    case Format::bf16: return body(Bf16{});
    case Format::int8: return body(GroupScaled<Format::int8>{});
    case Format::int4: return body(GroupScaled<Format::int4>{});
    case Format::int5: return body(GroupScaled<Format::int5>{});
    case Format::q5m: return body(GroupScaled<Format::q5m>{});
    case Format::q4k: return body(BlockScaled<Format::q4k>{});
    case Format::q5k: return body(BlockScaled<Format::q5k>{});
    case Format::q6k: return body(BlockScaled<Format::q6k>{});
    case Format::q2k: return body(BlockScaled<Format::q2k>{});
    case Format::q3k: return body(BlockScaled<Format::q3k>{});
    case Format::iq4: return body(GroupScaled<Format::iq4>{});
    case Format::iq4k: return body(GroupScaled<Format::iq4k>{});
    case Format::mxfp4: return body(GroupScaled<Format::mxfp4>{});
    case Format::nvfp4: return body(GroupScaled<Format::nvfp4>{});
    case Format::iq1: return body(Coded<Format::iq1>{{}, codebook});
    case Format::iq2xxs: return body(Coded<Format::iq2xxs>{{}, codebook});
    case Format::iq2: return body(Coded<Format::iq2>{{}, codebook});
    case Format::iq3xxs: return body(Coded<Format::iq3xxs>{{}, codebook});
    default: return body(Coded<Format::iq3>{{}, codebook});
  }
}

size_t panel_bytes(Format format, int inputs) {
  return with_format(format, [&](auto weights) {
    size_t header = weights.block_bytes(nullptr, 0);
    return parts(inputs, kBlock) * header + parts(inputs, kGroup) * size_t(weights.kBytes);
  });
}

// Reads up to kLanes weights of a checkpoint, from index `start` of a row of `count`.
FORETELL_INLINE Floats read_weights(Format source, const uint8_t* row, int start, int count) {
  if (!row || start >= count) return Floats{};
  if (source == Format::f32) {
    return load_some(reinterpret_cast<const float*>(row) + start, count - start);
  }
  Shorts halves = {};
  if (count - start >= kLanes) halves = load<Shorts>(row + 2 * start);
  else memcpy(&halves, row + 2 * start, 2 * (count - start));
  if (source == Format::f16) return from_f16(halves);
  return Floats(__builtin_convertvector(halves, Words) << 16);
}

template <class Weights>
void pack_block(Weights, const Tile* tiles, int groups, int column, uint8_t* block) {
  if constexpr (!Weights::kUnpackedWords) {
    for (int g = 0; g < groups; ++g) Weights::pack(tiles[g], column, block + g * Weights::kBytes);
  } else if constexpr (quantizes(Weights::kFormat)) {
    Rounding<Weights::kFormat>::pack(tiles, groups, column, block);
  }
}

void pack(Format source, const uint8_t* const* rows, int inputs, Format format, uint8_t* panel) {
  for (int column = 0; column < kPanel; column += kLanes) {
    for (int start = 0; start < inputs; start += kBlock) {
      int groups = least(parts(inputs - start, kGroup), kBlockGroups);
      float turned[kBlock][kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int k = 0; k < groups * kGroup; k += kLanes) {
          Floats run = read_weights(source, rows[column + lane], start + k, inputs);
          FORETELL_EACH(i, kLanes) turned[k + i][lane] = run[i];
        }
      }
      Tile tiles[kBlockGroups];
      memcpy(tiles, turned, groups * sizeof(Tile));
      uint8_t* block = panel + panel_bytes(format, start);
      with_format(format, [&](auto weights) { pack_block(weights, tiles, groups, column, block); });
    }
  }
}

void unpack(Format format, const Codebook* codebook, const uint8_t* panel, int inputs, int column,
            float* out) {
  for (int start = 0; start < inputs; start += kGroup) {
    const uint8_t* block = panel + panel_bytes(format, start - start % kBlock);
    float values[kGroup];
    auto read = [&](auto weights) {
      weights.unpack(block, start % kBlock / kGroup, column, values);
    };
    with_format(format, read, codebook);
    memcpy(out + start, values, sizeof(float) * least(kGroup, inputs - start));
  }
}

// A value is finite unless every bit of its exponent is set.
template <class Bits>
bool no_exponent_is(Bits full, const uint8_t* weights, int count) {
  Bits found = 0;
  for (int i = 0; i < count; ++i) found |= (load<Bits>(weights + i * sizeof(Bits)) & full) == full;
  return !found;
}

bool all_finite(Format source, const uint8_t* weights, int count) {
  if (source == Format::f32) return no_exponent_is<uint32_t>(0x7f800000, weights, count);
  return no_exponent_is<uint16_t>(source == Format::f16 ? 0x7c00 : 0x7f80, weights, count);
}

void encode(Format format, const float* values, int inputs, int row, int rows, uint8_t* encoded) {
  with_format(format, [&](auto weights) {
    auto* blocks = reinterpret_cast<typename decltype(weights)::Input*>(encoded);
    static_assert(sizeof *blocks <= kEncodedBlockBytes);
    for (int start = 0; start < inputs; start += kBlock) {
      Floats run[kBlock / kLanes];
      for (int i = 0; i < kBlock; i += kLanes) {
        run[i / kLanes] = load_some(values + start + i, inputs - start - i);
      }
      blocks[size_t(start / kBlock) * rows + row].set(run);
    }
  });
}

}  // namespace
