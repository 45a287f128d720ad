#include "batch.h"

#include <algorithm>

namespace foretell {

Batch::Batch(Processor& processor, const std::vector<Step>& steps)
    : processor(processor), steps_(steps) {
  for (const Step& step : steps) add(step);
}

void Batch::add(const Step& step) {
  Cache& cache = *step.cache;
  std::vector<int> parents = cache.pending_with(step.parents);
  int length = cache.length(), count = int(parents.size());
  int chain = 0;  // these nodes lie in the slots of their positions
  while (chain < count && parents[chain] == chain - 1) ++chain;
  for (int index = cache.pending(); index < count; ++index) {
    Node node{&cache, rows(), length + index, 0, {}, index >= count - step.scored};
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
    for (const Node& node : nodes) rope.angles(node.position(), table[node.index]);
  }
  return table;
}

void Batch::finish() {
  for (const auto& [cache, parents, scored] : steps_) {
    cache->parents_.insert(cache->parents_.end(), parents.begin(), parents.end());
    cache->pending_ = int(cache->parents_.size());
  }
}

}  // namespace foretell
