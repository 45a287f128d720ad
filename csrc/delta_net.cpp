#include "delta_net.h"

#include <algorithm>
#include <cmath>

namespace foretell {
namespace {

// A pending node to run: from one copy of the state, where -1 is the real one, into another.
struct Visit {
  int node, from, to;
  int row;  // that wants its output, or -1
};

// Depth first over the nodes that these rows descend from. A node's largest subtree goes last and
// takes over its copy, so the copies at any time are no more than the logarithm of the nodes.
std::vector<Visit> plan_walk(const Batch& batch, int begin, int end) {
  const std::vector<int>& parents = batch.parents.at(batch.nodes[begin].cache);
  int count = int(parents.size());
  std::vector<int> rows(count, -1), sizes(count + 1);  // the second by node + 1,
  std::vector<std::vector<int>> children(count + 1);   // as is this
  for (int row = begin; row < end; ++row) rows[batch.nodes[row].pending()] = row;
  for (int node = count - 1; node >= 0; --node) {
    if (rows[node] < 0 && !sizes[node + 1]) continue;
    sizes[parents[node] + 1] += ++sizes[node + 1];
    children[parents[node] + 1].push_back(node);
  }
  std::vector<Visit> visits, waiting;
  for (int node = -1, copy = -1;;) {
    std::vector<int>& next = children[node + 1];
    std::sort(next.begin(), next.end(), [&](int a, int b) { return sizes[a + 1] > sizes[b + 1]; });
    for (int child : next) {
      waiting.push_back(
          {child, copy, child == next[0] ? std::max(copy, 0) : copy + 1, rows[child]});
    }
    if (waiting.empty()) return visits;
    visits.push_back(waiting.back());
    waiting.pop_back();
    node = visits.back().node, copy = visits.back().to;
  }
}

// x / sqrt(sum of squares + 1e-6) times `factor`, as an RMSNorm.
Norm unit_norm(int size, float factor) {
  require(is_size(size), "a head's size is out of range");
  return {std::vector<float>(size, factor / std::sqrt(float(size))), {}, 1e-6f / size};
}

}  // namespace

DeltaNet::DeltaNet(Convolution mixing, DeltaSettings settings)
    : Recurrent(std::move(mixing)), DeltaSettings(std::move(settings)),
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

void DeltaNet::read(Batch& batch, Place place, Rows in, Rows out) const {
  std::vector<std::pair<History, std::vector<Visit>>> walks;
  int copies = 0;
  for (int row = 0, end = 0; row < batch.rows(); row = end) {
    while (end < batch.rows() && batch.nodes[end].cache == batch.nodes[row].cache) ++end;
    walks.emplace_back(history(batch, batch.nodes[row], place), plan_walk(batch, row, end));
    for (const Visit& visit : walks.back().second) copies = std::max(copies, visit.to + 1);
  }
  Processor& processor = batch.processor;
  processor.reserve(copies * state_floats() + scratch());
  processor.pool.run(int(walks.size()) * key_heads, [&](int task, int thread) {
    const History& past = walks[task / key_heads].first;
    int head = task % key_heads;
    float* own = processor.scratch(thread);
    auto copy = [&](int at) {
      return at < 0 ? past.memory() + head * state_floats() : own + at * state_floats();
    };
    for (auto [node, from, to, row] : walks[task / key_heads].second) {
      step(processor.kernels, past, node, head, copy(from), copy(to),
           row < 0 ? nullptr : in[row] + stored(), row < 0 ? nullptr : out[row], copy(copies));
    }
  });
}

void DeltaNet::replay(const Kernels& kernels, const History& past, const std::vector<int>& path,
                      int key_head, float* scratch) const {
  float* state = past.memory() + key_head * state_floats();
  for (int node : path)
    step(kernels, past, node, key_head, state, state, nullptr, nullptr, scratch);
}

void DeltaNet::step(const Kernels& kernels, const History& past, int node, int key_head,
                    const float* from, float* to, const float* gates, float* out,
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
    float strength = 1 / (1 + std::exp(-controls[0])),
          time = controls[value_heads] + decay_biases[head];
    float exponent = decay_rates[head] * (time > 20 ? time : std::log1p(std::exp(time)));
    float decay = exponent < -40 ? 0 : std::exp(exponent);  // subnormal products would be slow
    size_t at = size_t(member) * key_dim * width();
    kernels.delta_step(
        {query, key, value, decay, strength, key_dim, width(), from + at, to + at, result});
    if (!out) continue;
    norm.apply(kernels, result, value_dim, result);
    kernels.activate(Activation::silu, gates + head * value_dim, result, value_dim,
                     out + head * value_dim);
  }
}

}  // namespace foretell
