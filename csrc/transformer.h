// The decoder that Llama, Mistral, Qwen2 and Qwen3 have in common.
#pragma once

#include "cache.h"
#include "linear.h"

namespace foretell {

struct Shape {
  int heads, kv_heads, head_dim;
  float epsilon;
  std::vector<float> frequencies;  // [head_dim / 2], radians a position
  float rotation_scale;            // YaRN's attention factor
  bool wide_cache;
};

struct Layer {
  std::vector<float> attention_norm;
  Linear qkv;
  std::vector<float> query_norm, key_norm;  // [head_dim], or both empty
  int window;                               // positions seen, or 0 for all
  Linear output;
  std::vector<float> mlp_norm;
  Linear gate_up, down;
};

// New nodes for one cache. A parent counts from the cache's first pending node; -1 makes a root.
struct Step {
  Cache* cache;
  std::vector<int> parents;
  int scored;  // how many of the last nodes need logits
};

class Transformer {
 public:
  Transformer(std::shared_ptr<Processor>, Shape, std::vector<Layer>, std::vector<float> norm,
              Linear head);

  int hidden() const { return int(norm_.size()); }
  int vocabulary() const { return head_.matrix->outputs; }
  std::unique_ptr<Cache> new_cache() const { return std::make_unique<Cache>(processor_, layout()); }

  // Runs the nodes, whose embeddings are [count][hidden], and leaves them pending in their caches.
  // Returns logits as [scored nodes][vocabulary].
  std::unique_ptr<float[]> forward(const std::vector<Step>&, const float* embeddings, size_t count);

 private:
  friend class Pass;

  CacheLayout layout() const {
    return {int(layers_.size()), shape_.kv_heads, shape_.head_dim, shape_.wide_cache};
  }

  std::shared_ptr<Processor> processor_;
  Shape shape_;
  std::vector<Layer> layers_;
  std::vector<float> norm_;
  Linear head_;

  Multiplier multiplier_;
  int widest_ = 0;  // the most inputs or outputs of any layer's matrix
  Buffer activations_;
};

}  // namespace foretell
