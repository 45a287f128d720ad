#include "batch.h"

#include <algorithm>

namespace foretell {

Batch::Batch(Processor& processor, const std::vector<Step>& steps, bool read_only)
    : processor(processor), steps_(steps), read_only_(read_only) {
  for (const Step& step : steps) add(step);
}

void Batch::add(const Step& step) {
  Cache& cache = *step.cache;
  if (read_only_) {
    require(cache.length() > 0, "a borrowed cache must hold a token");
    for (int left = int(step.parents.size()); left > 0; --left) {
      nodes.push_back({&cache,
                       rows(),
                       cache.length(),
                       cache.length(),
                       {},
                       left <= step.scored,
                       cache.length() - 1});
    }
    slots = std::max(slots, cache.length());
    return;
  }
  const std::vector<int>& parents = this->parents[&cache] = cache.pending_with(step.parents);
  int length = cache.length(), count = int(parents.size());
  int chain = 0;  // these nodes lie in the slots of their positions
  while (chain < count && parents[chain] == chain - 1) ++chain;
  for (int index = cache.pending(); index < count; ++index) {
    Node node{
        &cache, rows(), length + index, 0, {}, index >= count - step.scored, length + count - 1};
    int ancestor = index;
    for (; ancestor >= chain; ancestor = parents[ancestor]) {
      node.branch.push_back(length + ancestor);
    }
    std::reverse(node.branch.begin(), node.branch.end());
    node.trunk = length + ancestor + 1;
    nodes.push_back(std::move(node));
  }
  for (auto& state : cache.states_) state->reserve(length + cache.pending(), length + count);
  cache.count_bytes();
  slots = std::max(slots, length + count);
}

Rows Batch::angles(const Rope& rope) {
  auto [found, fresh] = angles_.try_emplace(&rope);
  if (fresh && rows()) found->second.resize(size_t(nodes.back().index + 1) * rope.size());
  Rows table{found->second.data(), size_t(rope.size())};
  if (fresh) {
    // A node that only reads has the lineage of the last kept token, and stands one after it.
    for (const Node& node : nodes) rope.angles(node.position() + read_only_, table[node.index]);
  }
  return table;
}

void Batch::finish() {
  if (read_only_) return;
  for (const Step& step : steps_) {
    step.cache->parents_ = parents[step.cache];
    step.cache->pending_ = int(step.cache->parents_.size());
  }
}

}  // namespace foretell
