// Weights and inputs into the forms that the matrix product reads.
#pragma once

#include "kernels/compact.h"
#include "kernels/quantized.h"

namespace {

template <class Body>
FORETELL_INLINE auto with_format(Format format, Body body) {
  switch (format) {
    case Format::f32: return body(Plain<float>{});
    case Format::f16: return body(Plain<uint16_t>{});
    case Format::compact:  // packed and fed as bf16 is
    case Format::bf16: return body(Bf16{});
    case Format::int8: return body(Quantized<8>{});
    default: return body(Quantized<4>{});
  }
}

size_t group_bytes(Format format) {
  return with_format(format, [](auto weights) { return size_t(weights.kBytes); });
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

void pack(Format source, const uint8_t* const* rows, int inputs, Format format, uint8_t* panel) {
  with_format(format, [&](auto weights) {
    for (int column = 0; column < kPanel; column += kLanes) {
      for (int group = 0; group < parts(inputs, kGroup); ++group) {
        float turned[kGroup][kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          for (int k = 0; k < kGroup; k += kLanes) {
            Floats run = read_weights(source, rows[column + lane], group * kGroup + k, inputs);
            FORETELL_EACH(i, kLanes) turned[k + i][lane] = run[i];
          }
        }
        Tile tile;
        memcpy(tile, turned, sizeof tile);
        weights.pack(tile, column, panel + size_t(group) * weights.kBytes);
      }
    }
  });
}

void unpack(Format format, const uint8_t* panel, int inputs, int column, float* out) {
  auto from = [&](auto weights) {
    for (int k = 0; k < inputs; ++k) out[k] = weights.unpack(panel, k, column);
  };
  if (format == Format::f32) from(Plain<float>{});
  else if (format == Format::f16) from(Plain<uint16_t>{});
  else from(Bf16{});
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
    for (int group = 0; group < parts(inputs, kGroup); ++group) {
      Floats run[kGroup / kLanes];
      FORETELL_EACH(i, kGroup / kLanes) {
        int start = group * kGroup + i * kLanes;
        run[i] = load_some(values + start, inputs - start);
      }
      blocks[size_t(group / kBlockGroups) * rows + row].set(group % kBlockGroups, run);
    }
  });
}

}  // namespace
