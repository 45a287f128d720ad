#include "recurrent.h"

#include <algorithm>
#include <cstring>

namespace foretell {
namespace {

constexpr int kPageNodes = 8;
constexpr size_t kSparePages = 2;       // enough for most trees, so a round allocates nothing
constexpr int kPassNodes = 256;         // the most that one pass over a chunk of prompt has
constexpr size_t kMostCheckpoints = 6;  // each is as large as thousands of tokens' keys and values

size_t pages_for(int nodes) { return round_up(nodes, kPageNodes) / kPageNodes; }

const Recurrence& state_of(const Node& node, Place place) {
  return static_cast<const Recurrence&>(node.cache->state(place.state));
}

}  // namespace

const float* History::inputs(int node, int back) const {
  for (; back && node >= 0; --back) node = parents[node];
  return node >= 0 ? state.inputs(layer, node) : state.window(layer, back + 1);
}

float* History::memory() const { return state.memory(layer); }

Convolution::Convolution(const std::vector<float>& weights, std::vector<float> bias, int taps)
    : weights_(weights.size()), bias_(std::move(bias)), taps_(taps) {
  require(taps > 1 && is_size(weights.size()) && weights.size() % taps == 0,
          "a convolution has the wrong shape");
  require(bias_.empty() || bias_.size() == weights.size() / taps, "a bias has the wrong size");
  bias_.resize(weights.size() / taps);
  for (size_t i = 0; i < weights.size(); ++i)
    weights_[i % taps * channels() + i / taps] = weights[i];
}

void Convolution::apply(const Kernels& kernels, const History& history, int node, int first,
                        int count, float* out) const {
  std::copy_n(&bias_[first], count, out);
  for (int tap = 0; tap < taps_; ++tap) {
    kernels.add_products(history.inputs(node, taps_ - 1 - tap) + first,
                         &weights_[size_t(tap) * channels() + first], count, out);
  }
}

Place Recurrent::claim(States& states, const std::vector<Place>&) const {
  size_t at = 0;
  while (at < states.size() && !dynamic_cast<Recurrence*>(states[at].get())) ++at;
  if (at == states.size()) states.push_back(std::make_unique<Recurrence>());
  return {int(at), static_cast<Recurrence&>(*states[at]).add_layer(shared_from_this())};
}

float* Recurrent::stored_inputs(const Node& node, Place place) {
  return state_of(node, place).inputs(place.index, node.pending());
}

History Recurrent::history(const Batch& batch, const Node& node, Place place) {
  return {state_of(node, place), place.index, batch.parents.at(node.cache)};
}

int Recurrence::add_layer(std::shared_ptr<const Recurrent> mixer) {
  layers_.push_back({mixer, node_floats_, state_floats_});
  size_t window = size_t(mixer->convolution.taps() - 1) * mixer->convolution.channels();
  node_floats_ += mixer->stored();
  state_floats_ += (mixer->memory() + window + kWidestVector - 1) / kWidestVector * kWidestVector;
  return int(layers_.size()) - 1;
}

float* Recurrence::inputs(int layer, int node) const {
  auto* page = reinterpret_cast<float*>(pages_[node / kPageNodes]->data());
  return page + node % kPageNodes * node_floats_ + layers_[layer].inputs_at;
}

float* Recurrence::memory(int layer) const {
  return reinterpret_cast<float*>(current_->data()) + layers_[layer].state_at;
}

float* Recurrence::window(int layer, int back) const {
  const Recurrent& mixer = *layers_[layer].mixer;
  return memory(layer) + mixer.memory() + size_t(back - 1) * mixer.convolution.channels();
}

size_t Recurrence::bytes() const {
  size_t snapshots = checkpoints_.size() + (current_ && !checkpoints_.count(length_));
  return sizeof(float) * (snapshots * state_floats_ + pages_.size() * kPageNodes * node_floats_);
}

size_t Recurrence::growth(int, int end) const {
  size_t pages = std::max(pages_for(std::min(end - length_, kPassNodes)), pages_.size());
  size_t floats = (pages - pages_.size()) * kPageNodes * node_floats_;
  return sizeof(float) * (floats + (current_.use_count() == 1 ? 0 : state_floats_));
}

void Recurrence::reserve(int, int end) {
  own_current();
  while (pages_.size() < pages_for(end - length_)) {
    pages_.push_back(
        std::make_shared<CountedBuffer>(sizeof(float) * kPageNodes * node_floats_, ledger_));
  }
}

void Recurrence::own_current() {
  if (current_.use_count() == 1) return;
  auto fresh = std::make_shared<CountedBuffer>(sizeof(float) * state_floats_, ledger_);
  if (current_) std::memcpy(fresh->data(), current_->data(), fresh->size());
  current_ = std::move(fresh);
}

void Recurrence::keep(Processor& processor, int, const std::vector<int>& path) {
  if (path.empty()) return;
  own_current();
  std::vector<int> parents(path.back() + 1, -1);
  for (size_t i = 1; i < path.size(); ++i) parents[path[i]] = path[i - 1];
  std::vector<std::pair<int, int>> tasks;
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    processor.reserve(layers_[layer].mixer->scratch());
    for (int task = 0; task < layers_[layer].mixer->tasks(); ++task)
      tasks.emplace_back(layer, task);
  }
  processor.pool.run(int(tasks.size()), [&](int index, int thread) {
    auto [layer, task] = tasks[index];
    layers_[layer].mixer->replay(processor.kernels, {*this, layer, parents}, path, task,
                                 processor.scratch(thread));
  });
  processor.pool.run(int(layers_.size()), [&](int layer, int) {
    const Convolution& convolution = layers_[layer].mixer->convolution;
    for (int back = convolution.taps() - 1; back > 0; --back) {  // the oldest is overwritten first
      const float* newer = History{*this, layer, parents}.inputs(path.back(), back - 1);
      std::copy_n(newer, convolution.channels(), window(layer, back));
    }
  });
  length_ += int(path.size());
}

int Recurrence::reusable(int length) const {
  if (length == length_) return length;
  auto later = checkpoints_.upper_bound(length);
  return later == checkpoints_.begin() ? 0 : std::prev(later)->first;
}

// With too many, the one nearest to its predecessor goes, unless it is pinned or one of the last
// two: a chat's next turn departs near the end.
void Recurrence::checkpoint(int length) {
  if (length) checkpoints_.emplace(length, current_);
  if (checkpoints_.size() <= kMostCheckpoints) return;
  int previous = 0, nearest = 0, least_gap = length;
  for (auto at = checkpoints_.begin(); at != std::prev(checkpoints_.end(), 2);
       previous = at++->first) {
    if (std::count(pins.begin(), pins.end(), at->first)) continue;
    if (at->first - previous < least_gap) nearest = at->first, least_gap = at->first - previous;
  }
  checkpoints_.erase(nearest);
}

void Recurrence::truncate(int length) {
  pages_.resize(std::min(pages_.size(), kSparePages));
  if (length == length_) return;
  checkpoints_.erase(checkpoints_.upper_bound(length), checkpoints_.end());
  current_ = length ? checkpoints_.at(length) : nullptr;
  length_ = length;
}

std::unique_ptr<State> Recurrence::fork(int length) const {
  auto copy = std::make_unique<Recurrence>(*this);
  copy->pages_.clear();
  copy->truncate(length);
  return copy;
}

std::vector<int> Recurrence::blocks(int length) const { return {length}; }

void Recurrence::copy_block(int begin, int length, uint8_t* out) const {
  if (begin == length && current_) std::memcpy(out, current_->data(), block_bytes());
}

void Recurrence::adopt_block(int begin, std::shared_ptr<CountedBuffer> memory) {
  current_ = std::move(memory);
  length_ = begin;
}

}  // namespace foretell
