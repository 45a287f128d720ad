#include "transformer.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checks.h"

namespace foretell {

// One forward pass: the new nodes of every step, as the rows of one batch.
class Pass {
 public:
  Pass(Transformer& model, const std::vector<Step>& steps, const float* embeddings)
      : model_(model), shape_(model.shape_), processor_(*model.processor_),
        kernels_(processor_.kernels), steps_(steps) {
    for (const Step& step : steps) place(step);
    size_t hidden = model.hidden(), rows = nodes_.size();
    size_t wide = round_up(model.widest_, kWidestVector) + kWidestVector;  // off L1's 4 KiB stride
    float* memory = model.activations_.room_for<float>(rows * (2 * wide + hidden));
    in_ = {memory, wide};
    out_ = {memory + rows * wide, wide};
    residual_ = {memory + 2 * rows * wide, hidden};
    std::copy_n(embeddings, rows * hidden, residual_.data);
  }

  std::unique_ptr<float[]> run() {
    for (int index = 0; index < int(model_.layers_.size()); ++index) {
      const Layer& layer = model_.layers_[index];
      project(layer.attention_norm, layer.qkv, out_);
      processor_.pool.run(rows(), [&](int row, int) { remember(layer, index, row); });
      if (&layer == &model_.layers_.back()) drop_unscored();
      attend(index, layer.window);
      model_.multiplier_.apply(layer.output, rows(), in_, residual_, true, [](int) {});

      project(layer.mlp_norm, layer.gate_up, out_);
      int inner = layer.down.matrix->inputs;
      model_.multiplier_.apply(layer.down, rows(), in_, residual_, true, [&](int row) {
        kernels_.swiglu(out_[row], out_[row] + inner, inner, in_[row]);
      });
    }
    size_t vocabulary = model_.vocabulary();
    std::unique_ptr<float[]> logits(new float[rows() * vocabulary]);
    project(model_.norm_, model_.head_, {logits.get(), vocabulary});
    for (const Step& step : steps_) {
      std::vector<int>& parents = step.cache->parents_;
      parents.insert(parents.end(), step.parents.begin(), step.parents.end());
      step.cache->pending_ = int(parents.size());
    }
    return logits;
  }

 private:
  // Queries that attend together: more than a tree has, and few enough for their scores to stay
  // in the processor's cache.
  static constexpr int kTile = 48;

  struct Node {
    Cache* cache;
    int slot, trunk;
    std::vector<int> branch;
    std::vector<float> turn;  // cosines, then sines
    bool scored;

    int position() const { return trunk + int(branch.size()) - 1; }
  };

  // A run of one cache's queries, counted over (row, query head of the key-value head).
  struct Tile {
    int kv_head, begin, end;
  };

  int rows() const { return int(nodes_.size()); }

  void place(const Step& step) {
    Cache& cache = *step.cache;
    std::vector<int> parents = cache.parents_;
    parents.insert(parents.end(), step.parents.begin(), step.parents.end());
    int length = cache.length(), count = int(parents.size());
    require(is_size(size_t(length) + parents.size()), "the sequence is too long");
    int chain = 0;  // these nodes lie in the slots of their positions
    while (chain < count && parents[chain] == chain - 1) ++chain;
    for (int index = cache.pending(); index < count; ++index) {
      require(parents[index] >= -1 && parents[index] < index, "a parent must precede its child");
      Node node{&cache, length + index, 0, {}, {}, index >= count - step.scored};
      int ancestor = index;
      for (; ancestor >= chain; ancestor = parents[ancestor])
        node.branch.push_back(length + ancestor);
      std::reverse(node.branch.begin(), node.branch.end());
      node.trunk = length + ancestor + 1;
      node.turn = turn_at(node.position());
      nodes_.push_back(std::move(node));
    }
    cache.make_writable(length + cache.pending(), length + count);
    slots_ = std::max(slots_, length + count);
  }

  std::vector<float> turn_at(int position) const {
    size_t half = shape_.frequencies.size();
    std::vector<float> turn(2 * half);
    for (size_t i = 0; i < half; ++i) {
      float angle = float(position) * shape_.frequencies[i];  // in float, as models were trained
      turn[i] = std::cos(angle) * shape_.rotation_scale;
      turn[half + i] = std::sin(angle) * shape_.rotation_scale;
    }
    return turn;
  }

  void project(const std::vector<float>& norm, const Linear& linear, Rows out) {
    model_.multiplier_.apply(linear, rows(), in_, out, false, [&](int row) {
      kernels_.normalize(residual_[row], norm.data(), model_.hidden(), shape_.epsilon, in_[row]);
    });
  }

  // Rotates a row's queries and keys, and writes its keys and values to the cache.
  void remember(const Layer& layer, int index, int row) {
    const Node& node = nodes_[row];
    int dim = shape_.head_dim;
    for (int head = 0; head < shape_.heads + shape_.kv_heads; ++head) {
      float* vector = out_[row] + head * dim;
      const std::vector<float>& norm = head < shape_.heads ? layer.query_norm : layer.key_norm;
      if (!norm.empty()) kernels_.normalize(vector, norm.data(), dim, shape_.epsilon, vector);
      kernels_.rotate(vector, node.turn.data(), node.turn.data() + dim / 2, dim / 2);
      if (head >= shape_.heads) {
        kernels_.remember(node.cache->head(index, head - shape_.heads), node.slot, vector,
                          vector + shape_.kv_heads * dim);
      }
    }
  }

  // Once the last layer has their keys and values, rows that need no logits are finished.
  void drop_unscored() {
    int kept = 0;
    for (int row = 0; row < rows(); ++row) {
      if (!nodes_[row].scored) continue;
      if (kept < row) {
        std::copy_n(residual_[row], model_.hidden(), residual_[kept]);
        std::copy_n(out_[row], shape_.heads * shape_.head_dim, out_[kept]);
        nodes_[kept] = std::move(nodes_[row]);
      }
      ++kept;
    }
    nodes_.resize(kept);
  }

  void attend(int index, int window) {
    int group = shape_.heads / shape_.kv_heads;
    std::vector<Tile> tiles;
    for (int kv_head = 0; kv_head < shape_.kv_heads; ++kv_head) {
      for (int row = 0, end = 0; row < rows(); row = end) {
        while (end < rows() && nodes_[end].cache == nodes_[row].cache) ++end;
        for (int query = row * group; query < end * group; query += kTile) {
          tiles.push_back({kv_head, query, std::min(query + kTile, end * group)});
        }
      }
    }
    processor_.reserve(kTile * attention_scratch(slots_, model_.layout().width()));
    processor_.pool.run(int(tiles.size()), [&](int task, int thread) {
      auto [kv_head, begin, end] = tiles[task];
      Query queries[kTile];
      for (int query = begin; query < end; ++query) {
        int row = query / group, at = (kv_head * group + query % group) * shape_.head_dim;
        const Node& node = nodes_[row];
        queries[query - begin] = {
            out_[row] + at, in_[row] + at, {node.position(), node.trunk, node.branch.data()}};
      }
      kernels_.attend(nodes_[begin / group].cache->head(index, kv_head), queries, end - begin,
                      window, processor_.scratch(thread));
    });
  }

  Transformer& model_;
  const Shape& shape_;
  Processor& processor_;
  const Kernels& kernels_;
  const std::vector<Step>& steps_;
  std::vector<Node> nodes_;
  int slots_ = 0;  // in the longest cache
  Rows residual_, in_, out_;
};

Transformer::Transformer(std::shared_ptr<Processor> processor, Shape shape,
                         std::vector<Layer> layers, std::vector<float> norm, Linear head)
    : processor_(std::move(processor)), shape_(std::move(shape)), layers_(std::move(layers)),
      norm_(std::move(norm)), head_(std::move(head)), multiplier_(*processor_) {
  int64_t heads = shape_.heads, kv_heads = shape_.kv_heads, dim = shape_.head_dim;
  require(is_size(heads) && is_size(kv_heads) && heads % kv_heads == 0,
          "query heads must be a multiple of key-value heads");
  require(is_size(dim) && size_t(dim) == 2 * shape_.frequencies.size(),
          "a head needs one frequency for each pair of its values");
  require(is_size(layers_.size() * kv_heads), "the number of layers is out of range");
  require(head_.matrix->inputs == hidden(), "the output layer has the wrong shape");
  for (const Layer& layer : layers_) {
    int inner = layer.down.matrix->inputs;
    require(layer.qkv.maps(hidden(), (heads + 2 * kv_heads) * dim) &&
                layer.output.maps(int(heads * dim), hidden()) &&
                layer.gate_up.maps(hidden(), 2 * inner) && layer.down.maps(inner, hidden()),
            "a layer's matrix has the wrong shape");
    require(layer.attention_norm.size() == norm_.size() && layer.mlp_norm.size() == norm_.size() &&
                layer.query_norm.size() == layer.key_norm.size() &&
                (layer.key_norm.empty() || layer.key_norm.size() == size_t(dim)),
            "a layer's norm has the wrong size");
    require(layer.window >= 0, "a window cannot be negative");
    widest_ = std::max({widest_, hidden(), layer.qkv.matrix->outputs, 2 * inner});
  }
}

std::unique_ptr<float[]> Transformer::forward(const std::vector<Step>& steps,
                                              const float* embeddings, size_t count) {
  std::set<const Cache*> caches;
  size_t nodes = 0;
  for (const auto& [cache, parents, scored] : steps) {
    require(cache && cache->processor == processor_ && cache->layout == layout(),
            "a cache belongs to another model");
    require(caches.insert(cache).second, "a cache appears twice in one pass");
    require(scored >= 0 && size_t(scored) <= parents.size(), "only new nodes can be scored");
    nodes += parents.size();
  }
  require(nodes == count, "every node needs one embedding");
  require(is_size(count * shape_.heads), "the number of nodes is out of range");
  std::lock_guard lock(processor_->mutex);
  return Pass(*this, steps, embeddings).run();
}

}  // namespace foretell
