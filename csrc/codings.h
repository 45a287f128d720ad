// How the codebook formats, IQ1 to IQ3, lie in a panel. Their levels would take a third more memory
// than their indices, so a product decodes each block as it comes to it.
//
//   weight = unit * (2 * scale + 1) * sign * codebook[index][input]
//
// A block is an f16 unit for each output, and then eight groups. Each array in a group has an entry
// for each output:
//
//   the indices' low bytes; their other bits; a word of signs; two spans' scales, a nibble each
//
// The sign of input 4 * quad + k is bit `quad` of byte k.
#pragma once

#include "layouts.h"

namespace foretell {

struct Coding {
  int indices;    // in a group
  int high_bits;  // of an index, past its eighth
  int code_bits;  // of a weight in the codebook
  bool signs;
};

static constexpr bool is_coded(Format format) { return format >= Format::iq1; }

static constexpr Coding coding_of(Format format) {
  switch (format) {
    case Format::iq1: return {4, 4, 4, false};    // holds IQ1_S and IQ1_M
    case Format::iq2xxs: return {4, 0, 2, true};  // IQ2_XXS
    case Format::iq2: return {4, 2, 2, true};     // IQ2_XS and IQ2_S
    case Format::iq3xxs: return {8, 0, 3, true};  // IQ3_XXS
    default: return {8, 1, 3, true};              // IQ3_S
  }
}

constexpr int kCodedHeaderBytes = 2 * kPanel;

// Where each array begins in a group.
static constexpr int low_bytes_at(int index) { return index * kPanel; }
static constexpr int high_bits_at(Coding of, int index) {
  return (of.indices + index * of.high_bits / 8) * kPanel;
}
static constexpr int high_shift(Coding of, int index) { return index * of.high_bits % 8; }
static constexpr int signs_at(Coding of) { return high_bits_at(of, of.indices); }
static constexpr int scales_at(Coding of) { return signs_at(of) + of.signs * 4 * kPanel; }
static constexpr int group_bytes(Coding of) { return scales_at(of) + kPanel; }

}  // namespace foretell
