#include "cache.h"

#include <algorithm>

#include "checks.h"

namespace foretell {

Cache::Cache(std::shared_ptr<Processor> processor, std::shared_ptr<const States> blank)
    : processor(std::move(processor)), blank(std::move(blank)) {
  for (const auto& state : *this->blank) states_.push_back(state->fork(0));
}

size_t Cache::growth(int length) const {
  require(length <= kLargestSize, "the sequence is too long");
  std::lock_guard lock(processor->mutex);
  int begin = length_ + pending_;
  size_t bytes = 0;
  for (const auto& state : states_) bytes += length > begin ? state->growth(begin, length) : 0;
  return bytes;
}

void Cache::keep(const std::vector<int>& path) {
  std::lock_guard lock(processor->mutex);
  for (size_t i = 0; i < path.size(); ++i) {
    require(path[i] >= 0 && path[i] < pending_ && parents_[path[i]] == (i ? path[i - 1] : -1),
            "the nodes to keep are not a path from a root");
  }
  for (auto& state : states_) state->keep(*processor, length_, path);
  cut(length_ + int(path.size()));
}

int Cache::reusable(int length) const {
  std::lock_guard lock(processor->mutex);
  return common_reusable(length);
}

void Cache::checkpoint() {
  std::lock_guard lock(processor->mutex);
  for (auto& state : states_) state->checkpoint(length_);
}

void Cache::pin(const std::vector<int>& lengths) {
  for (int length : lengths) require(is_size(length), "a pinned length is out of range");
  std::lock_guard lock(processor->mutex);
  for (auto& state : states_) state->pins = lengths;
}

void Cache::truncate(int length) {
  std::lock_guard lock(processor->mutex);
  require(common_reusable(length) == length, "the cache cannot go back to that token");
  cut(length);
}

std::unique_ptr<Cache> Cache::fork(int length) const {
  std::lock_guard lock(processor->mutex);
  require(common_reusable(length) == length, "the cache cannot go back to that token");
  auto copy = std::make_unique<Cache>(processor, blank);
  for (size_t i = 0; i < states_.size(); ++i) copy->states_[i] = states_[i]->fork(length);
  copy->cut(length);
  return copy;
}

std::vector<int> Cache::positions(const std::vector<int>& parents) const {
  std::lock_guard lock(processor->mutex);
  std::vector<int> all;
  for (int parent : pending_with(parents)) all.push_back(parent < 0 ? length() : all[parent] + 1);
  return {all.begin() + pending_, all.end()};
}

std::vector<std::pair<int, int>> Cache::blocks(int length, int held) const {
  require(is_size(length), "the sequence is too long");
  std::vector<std::pair<int, int>> needed;
  for (size_t state = 0; state < states_.size(); ++state) {
    for (int begin : states_[state]->blocks(length)) {
      if (std::min(begin + kPage, length) > held) needed.emplace_back(state, begin);
    }
  }
  return needed;
}

std::vector<size_t> Cache::block_bytes() const {
  std::vector<size_t> sizes;
  for (const auto& state : states_) sizes.push_back(state->block_bytes());
  return sizes;
}

CacheBlock Cache::block(int state, int begin) const {
  require(size_t(state) < states_.size() && begin >= 0, "the cache has no such block");
  const State& own = *states_[state];
  auto memory = std::make_shared<CountedBuffer>(own.block_bytes(), own.ledger_);
  own.copy_block(begin, length_, memory->data());
  return {state, begin, memory};
}

void Cache::restore(int length, const std::vector<CacheBlock>& given) {
  std::lock_guard lock(processor->mutex);
  auto needed = blocks(length, length_);
  auto fits = [&](const CacheBlock& block, std::pair<int, int> place) {
    return std::pair(block.state, block.begin) == place &&
           block.memory->ledger == states_[block.state]->ledger_;
  };
  require(length > length_ &&
              std::equal(given.begin(), given.end(), needed.begin(), needed.end(), fits),
          "these are not the blocks that the cache lacks");
  for (const auto& [state, begin, memory] : given) states_[state]->adopt_block(begin, memory);
  cut(length);
}

// The parents of the pending nodes, and then of the new ones.
std::vector<int> Cache::pending_with(const std::vector<int>& parents) const {
  std::vector<int> all = parents_;
  for (int parent : parents) {
    require(parent >= -1 && parent < int(all.size()), "a parent must precede its child");
    all.push_back(parent);
  }
  require(length_ + all.size() <= size_t(kLargestSize), "the sequence is too long");
  return all;
}

// One state may send another further back, so they are asked until they agree.
int Cache::common_reusable(int length) const {
  require(length >= 0 && length <= length_, "the cache does not hold that many tokens");
  for (int asked = -1; asked != length;) {
    asked = length;
    for (const auto& state : states_) length = state->reusable(length);
  }
  return length;
}

void Cache::cut(int length) {
  for (auto& state : states_) state->truncate(length);
  parents_.clear();
  pending_ = 0;
  length_ = length;
  count_bytes();
}

void Cache::count_bytes() {
  size_t bytes = 0;
  for (const auto& state : states_) bytes += state->bytes();
  bytes_ = bytes;
}

}  // namespace foretell
