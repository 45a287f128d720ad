// Mamba-2, as Granite 4 and Nemotron-H have it. Its x, B and C are values, keys and queries here.
#pragma once

#include "linear_attention.h"

namespace foretell {

// A row is the gates and the values, each group's key, each group's query, and each head's time.
struct MambaSettings {
  int head_dim, key_dim;
  // A head's time step is softplus(its input + bias), and its state decays by exp(rate * that).
  std::vector<float> decay_rates, time_biases;
  std::vector<float> skips;  // the share of a head's value that goes straight to its output
  std::vector<Norm> norms;   // of the gated outputs of each group of heads
};

class Mamba : public LinearAttention, private MambaSettings {
 public:
  Mamba(Convolution, MambaSettings);

  int inputs() const override { return outputs() + convolution.channels() + heads(); }
  int outputs() const override { return heads() * head_dim; }
  // The row without its gates, and then the convolved keys and queries, which heads share.
  int stored() const override { return convolved_at() + 2 * groups() * key_dim; }
  int tasks() const override { return heads(); }
  size_t scratch() const override { return 2 * width(); }

  void write(Batch&, Place, Rows in) const override;
  void read(Batch&, Place, Rows in, Rows out) const override;

 private:
  int heads() const { return int(skips.size()); }
  int groups() const { return int(norms.size()); }
  int width() const { return round_up(head_dim, kWidestVector); }
  int convolved_at() const { return convolution.channels() + heads(); }
  size_t state_floats() const override { return size_t(key_dim) * width(); }
  void step(const Kernels&, const History&, int node, int head, const float* from, float* to,
            const float* in, float* out, float* scratch) const override;
};

}  // namespace foretell
