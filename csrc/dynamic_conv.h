// DFlash 2's convolutions along a block of rows, one on each side of a mixer or a feed-forward
// block. A row's kernel is a base for each channel, plus its own term for each group of channels.
#pragma once

#include <algorithm>

#include "batch.h"
#include "projection.h"

namespace foretell {

struct DynamicConv {
  Projection terms;         // of a row's normalized input: [side][tap][group]
  std::vector<float> base;  // [side][tap][channel]
  int taps;                 // the first is the row's own

  int channels() const { return terms.inputs(); }
  int groups() const { return terms.outputs() / (2 * taps); }
  bool fits(int hidden) const {
    return is_size(taps) && channels() == hidden && base.size() == size_t(2) * taps * hidden &&
           terms.outputs() % (2 * taps) == 0 && hidden % groups() == 0;
  }

  // `own` are the row's terms. It reads no row of another sequence, or of an earlier pass.
  void apply(int side, const Batch& batch, int row, const float* own, Rows in, float* out) const {
    int width = channels(), count = groups(), size = width / count;
    std::fill_n(out, width, 0.0f);
    for (int tap = 0; tap < taps && tap <= row; ++tap) {
      if (batch.nodes[row - tap].cache != batch.nodes[row].cache) break;
      size_t kernel = size_t(side) * taps + tap;
      const float *shared = &base[kernel * width], *values = in[row - tap];
      for (int group = 0; group < count; ++group) {
        float term = own[kernel * count + group];
        for (int at = group * size; at < (group + 1) * size; ++at) {
          out[at] += (shared[at] + term) * values[at];
        }
      }
    }
  }
};

}  // namespace foretell
