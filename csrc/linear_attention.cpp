#include "linear_attention.h"

#include <algorithm>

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

}  // namespace

void LinearAttention::read(Batch& batch, Place place, Rows in, Rows out) const {
  std::vector<std::pair<History, std::vector<Visit>>> walks;
  int copies = 0, parts = tasks();
  for (int row = 0, end = 0; row < batch.rows(); row = end) {
    while (end < batch.rows() && batch.nodes[end].cache == batch.nodes[row].cache) ++end;
    walks.emplace_back(history(batch, batch.nodes[row], place), plan_walk(batch, row, end));
    for (const Visit& visit : walks.back().second) copies = std::max(copies, visit.to + 1);
  }
  Processor& processor = batch.processor;
  size_t floats = state_floats();
  processor.reserve(copies * floats + scratch());
  processor.pool.run(int(walks.size()) * parts, [&](int index, int thread) {
    const History& past = walks[index / parts].first;
    int task = index % parts;
    float* own = processor.scratch(thread);
    auto copy = [&](int at) { return at < 0 ? past.memory() + task * floats : own + at * floats; };
    for (auto [node, from, to, row] : walks[index / parts].second) {
      step(processor.kernels, past, node, task, copy(from), copy(to), row < 0 ? nullptr : in[row],
           row < 0 ? nullptr : out[row], copy(copies));
    }
  });
}

void LinearAttention::replay(const Kernels& kernels, const History& past,
                             const std::vector<int>& path, int task, float* scratch) const {
  float* state = past.memory() + task * state_floats();
  for (int node : path) step(kernels, past, node, task, state, state, nullptr, nullptr, scratch);
}

}  // namespace foretell
