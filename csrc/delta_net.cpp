#include "delta_net.h"

#include <algorithm>
#include <cmath>

namespace foretell {
namespace {

// x / sqrt(sum of squares + 1e-6) times `factor`, as an RMSNorm.
Norm unit_norm(int size, float factor) {
  require(is_size(size), "a head's size is out of range");
  return {std::vector<float>(size, factor / std::sqrt(float(size))), {}, 1e-6f / size};
}

}  // namespace

DeltaNet::DeltaNet(Convolution mixing, DeltaSettings settings)
    : LinearAttention(std::move(mixing)), DeltaSettings(std::move(settings)),
      query_norm_(unit_norm(key_dim, 1 / std::sqrt(float(key_dim)))),
      key_norm_(unit_norm(key_dim, 1)) {
  require(is_size(key_heads) && is_size(value_heads) && value_heads % key_heads == 0,
          "value heads must be a multiple of key heads");
  require(convolution.channels() ==
              int64_t(2) * key_heads * key_dim + int64_t(value_heads) * norm.size(),
          "a convolution does not fit the heads");
  require(is_size(int64_t(key_dim) * width()), "a head's size is out of range");
  require(int(decay_rates.size()) == value_heads && decay_biases.size() == decay_rates.size(),
          "each value head needs its decay");
  auto is_inside = [&](int at) { return at >= 0 && at < inputs(); };
  require(order.empty() ||
              (int(order.size()) == inputs() && std::all_of(order.begin(), order.end(), is_inside)),
          "the order of a row does not fit it");
}

void DeltaNet::write(Batch& batch, Place place, Rows in) const {
  batch.processor.reserve(order.size());
  batch.processor.pool.run(batch.rows(), [&](int row, int thread) {
    float* sorted = batch.processor.scratch(thread);
    std::transform(order.begin(), order.end(), sorted, [&](int at) { return in[row][at]; });
    std::copy_n(sorted, order.size(), in[row]);
    std::copy_n(in[row], stored(), stored_inputs(batch.nodes[row], place));
  });
}

void DeltaNet::step(const Kernels& kernels, const History& past, int node, int key_head,
                    const float* from, float* to, const float* in, float* out,
                    float* scratch) const {
  int value_dim = norm.size(), group = value_heads / key_heads;
  float *value = scratch, *result = value + width(), *query = result + width(),
        *key = query + key_dim;
  auto mix = [&](int first, int count, float* mixed) {
    convolution.apply(kernels, past, node, first, count, mixed);
    kernels.activate(Activation::silu, mixed, nullptr, count, mixed);
  };
  mix(key_head * key_dim, key_dim, query);
  mix((key_heads + key_head) * key_dim, key_dim, key);
  query_norm_.apply(kernels, query, key_dim, query);
  key_norm_.apply(kernels, key, key_dim, key);
  std::fill(value + value_dim, result, 0.0f);
  for (int member = 0; member < group; ++member) {
    int head = tiled ? member * key_heads + key_head : key_head * group + member;
    mix(2 * key_heads * key_dim + head * value_dim, value_dim, value);
    const float* controls = past.inputs(node) + convolution.channels() + head;
    float strength = 1 / (1 + std::exp(-controls[0]));
    float decay =
        decay_over(softplus(controls[value_heads] + decay_biases[head]), decay_rates[head]);
    size_t at = size_t(member) * key_dim * width();
    kernels.delta_step(
        {query, key, value, decay, strength, key_dim, width(), from + at, to + at, result, true});
    if (!out) continue;
    norm.apply(kernels, result, value_dim, result);
    kernels.activate(Activation::silu, in + stored() + head * value_dim, result, value_dim,
                     out + head * value_dim);
  }
}

}  // namespace foretell
