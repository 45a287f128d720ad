// The gated delta net of Qwen3.5 and Qwen3-Next.
#pragma once

#include "linear_attention.h"

namespace foretell {

// A row is the queries, keys and values, a strength and a decay for each value head, and the gates.
struct DeltaSettings {
  int key_heads, key_dim, value_heads;
  // A head's state decays by exp(rate * softplus(its input + bias)).
  std::vector<float> decay_rates, decay_biases;
  Norm norm;               // of each head's output, whose size it has
  bool tiled;              // value heads take the key heads in turn, rather than in runs
  std::vector<int> order;  // if a row comes in another order: where each of its values lies
};

class DeltaNet : public LinearAttention, private DeltaSettings {
 public:
  DeltaNet(Convolution, DeltaSettings);

  int inputs() const override { return stored() + outputs(); }
  int outputs() const override { return value_heads * norm.size(); }
  int stored() const override { return convolution.channels() + 2 * value_heads; }
  int tasks() const override { return key_heads; }
  size_t scratch() const override { return 2 * width() + round_up(2 * key_dim, kWidestVector); }

  void write(Batch&, Place, Rows in) const override;

 private:
  int width() const { return round_up(norm.size(), kWidestVector); }
  // Of the value heads that share a key head.
  size_t state_floats() const override {
    return size_t(value_heads / key_heads) * key_dim * width();
  }
  void step(const Kernels&, const History&, int node, int key_head, const float* from, float* to,
            const float* in, float* out, float* scratch) const override;

  const Norm query_norm_, key_norm_;
};

}  // namespace foretell
