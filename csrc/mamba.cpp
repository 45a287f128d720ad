#include "mamba.h"

#include <algorithm>

namespace foretell {

Mamba::Mamba(Convolution mixing, MambaSettings settings)
    : LinearAttention(std::move(mixing)), MambaSettings(std::move(settings)) {
  require(is_size(skips.size()) && is_size(norms.size()) && heads() % groups() == 0,
          "heads must be a multiple of groups");
  require(is_size(head_dim) && is_size(key_dim) && is_size(state_floats()),
          "a head's size is out of range");
  require(convolution.channels() == int64_t(heads()) * head_dim + int64_t(2) * groups() * key_dim,
          "a convolution does not fit the heads");
  require(decay_rates.size() == skips.size() && time_biases.size() == skips.size(),
          "each head needs its decay");
  for (const Norm& norm : norms) {
    require(norm.size() == outputs() / groups(), "a norm does not fit the heads");
  }
}

// A node's convolution reads what its ancestors stored, so all rows are stored first.
void Mamba::write(Batch& batch, Place place, Rows in) const {
  const Kernels& kernels = batch.processor.kernels;
  int count = 2 * groups() * key_dim;
  batch.processor.pool.run_rows(batch.rows(), convolved_at(), [&](int row) {
    std::copy_n(in[row] + outputs(), convolved_at(), stored_inputs(batch.nodes[row], place));
  });
  batch.processor.pool.run_rows(batch.rows(), count * convolution.taps(), [&](int row) {
    const Node& node = batch.nodes[row];
    float* convolved = stored_inputs(node, place) + convolved_at();
    convolution.apply(kernels, history(batch, node, place), node.pending(), outputs(), count,
                      convolved);
    kernels.activate(Activation::silu, convolved, nullptr, count, convolved);
  });
}

void Mamba::read(Batch& batch, Place place, Rows in, Rows out) const {
  LinearAttention::read(batch, place, in, out);
  batch.processor.pool.run_rows(batch.rows(), outputs(), [&](int row) {
    float* group = out[row];
    for (const Norm& norm : norms) {
      norm.apply(batch.processor.kernels, group, norm.size(), group);
      group += norm.size();
    }
  });
}

void Mamba::step(const Kernels& kernels, const History& past, int node, int head, const float* from,
                 float* to, const float* in, float* out, float* scratch) const {
  int first = head * head_dim;
  float *value = scratch, *result = value + width();
  convolution.apply(kernels, past, node, first, head_dim, value);
  kernels.activate(Activation::silu, value, nullptr, head_dim, value);
  std::fill(value + head_dim, result, 0.0f);

  const float* key = past.inputs(node) + convolved_at() + head / (heads() / groups()) * key_dim;
  const float* query = key + groups() * key_dim;
  float time = softplus(past.inputs(node)[convolution.channels() + head] + time_biases[head]);
  float decay = decay_over(time, decay_rates[head]);
  kernels.delta_step({query, key, value, decay, time, key_dim, width(), from, to, result, false});
  if (!out) return;
  kernels.add(value, head_dim, skips[head], result);
  kernels.activate(Activation::silu, in + first, result, head_dim, out + first);
}

}  // namespace foretell
