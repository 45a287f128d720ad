// LFM2's gated short convolution. A row is two gates and then the values.
#pragma once

#include <algorithm>
#include <functional>

#include "recurrent.h"

namespace foretell {

class ShortConv : public Recurrent {
 public:
  using Recurrent::Recurrent;

  int inputs() const override { return 3 * outputs(); }
  int outputs() const override { return convolution.channels(); }

  void write(Batch& batch, Place place, Rows in) const override {
    batch.processor.pool.run(batch.rows(), [&](int row, int) {
      const float* gate = in[row];
      std::transform(gate, gate + outputs(), gate + 2 * outputs(),
                     stored_inputs(batch.nodes[row], place), std::multiplies<float>());
    });
  }

  void read(Batch& batch, Place place, Rows in, Rows out) const override {
    batch.processor.pool.run(batch.rows(), [&](int row, int) {
      const Node& node = batch.nodes[row];
      convolution.apply(batch.processor.kernels, history(batch, node, place), node.pending(), 0,
                        outputs(), out[row]);
      std::transform(out[row], out[row] + outputs(), in[row] + outputs(), out[row],
                     std::multiplies<float>());
    });
  }
};

}  // namespace foretell
