#include "attention.h"

#include <algorithm>

#include "kv_pages.h"

namespace foretell {
namespace {

// Queries that attend together: more than a tree has, and few enough for their scores to stay in
// the processor's cache.
constexpr int kTile = 48;

// A run of one cache's queries, counted over (row, query head of the key-value head).
struct Tile {
  int kv_head, begin, end;
};

Head head_of(const Node& node, Place place, int kv_head) {
  return static_cast<KVPages&>(node.cache->state(place.state)).head(place.index + kv_head);
}

std::vector<Tile> tiles_of(const Batch& batch, int kv_heads, int group) {
  std::vector<Tile> tiles;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (int row = 0, end = 0; row < batch.rows(); row = end) {
      while (end < batch.rows() && batch.nodes[end].cache == batch.nodes[row].cache) ++end;
      for (int query = row * group; query < end * group; query += kTile) {
        tiles.push_back({kv_head, query, std::min(query + kTile, end * group)});
      }
    }
  }
  return tiles;
}

}  // namespace

Attention::Attention(AttentionSettings settings) : AttentionSettings(std::move(settings)) {
  require(is_size(heads) && is_size(kv_heads) && heads % kv_heads == 0,
          "query heads must be a multiple of key-value heads");
  require(is_size(head_dim) && is_size(int64_t(heads) * head_dim), "a head's size is out of range");
  require(!rope || (rope->size() > 0 && rope->size() <= head_dim), "RoPE does not fit the heads");
  auto fits = [&](const std::optional<Norm>& norm, int count) {
    return !norm || norm->size() == head_dim || norm->size() == count * head_dim;
  };
  require(fits(query_norm, heads) && fits(key_norm, kv_heads) && fits(value_norm, kv_heads),
          "a norm does not fit the heads");
  require(!gated || (!growth && (!query_norm || query_norm->size() == head_dim)),
          "gated queries are normalized a head at a time, and do not grow");
  require(scoring.window == 0 || is_size(scoring.window), "a window is out of range");
  require(growth_period > 0, "the period of the queries' growth must be positive");
}

Place Attention::claim(States& states, const std::vector<Place>& earlier) const {
  auto pages_at = [&](size_t index) {
    auto* pages = dynamic_cast<KVPages*>(states[index].get());
    return pages && pages->window == scoring.window && pages->wide == wide_cache ? pages : nullptr;
  };
  if (shared_layer) {
    require(size_t(*shared_layer) < earlier.size(), "keys are shared with an earlier layer");
    Place place = earlier[*shared_layer];
    require(
        pages_at(place.state) && pages_at(place.state)->has_heads(place.index, kv_heads, head_dim),
        "layers that share keys must have the same heads and window");
    return place;
  }
  size_t state = 0;
  while (state < states.size() && !pages_at(state)) ++state;
  if (state == states.size()) {
    states.push_back(std::make_unique<KVPages>(scoring.window, wide_cache));
  }
  return {int(state), pages_at(state)->add_heads(kv_heads, head_dim)};
}

void Attention::write(Batch& batch, Place place, Rows in) const {
  const Kernels& kernels = batch.processor.kernels;
  Rows angles = rope ? batch.angles(*rope) : Rows{};
  batch.processor.pool.run(batch.rows(), [&](int row, int) {
    const Node& node = batch.nodes[row];
    auto prepare = [&](float* values, int count, const std::optional<Norm>& norm) {
      if (norm) norm->apply(kernels, values, count * head_dim, values);
      for (int head = 0; rope && head < count; ++head) {
        int half = rope->size() / 2;
        kernels.rotate(values + head * head_dim, angles[node.index], angles[node.index] + half,
                       half);
      }
    };
    float* queries = in[row];
    for (int head = 0; gated && head < heads; ++head)
      prepare(queries + head * query_stride(), 1, query_norm);
    if (!gated) prepare(queries, heads, query_norm);
    if (growth) {
      float factor = 1 + growth * std::log(1.0f + node.position() / growth_period);
      kernels.scale(queries, outputs(), factor, 0);
    }
    if (!writes()) return;
    float *keys = queries + heads * query_stride(), *values = keys + kv_heads * head_dim;
    prepare(keys, kv_heads, key_norm);
    if (value_norm) value_norm->apply(kernels, values, kv_heads * head_dim, values);
    for (int head = 0; head < kv_heads; ++head) {
      kernels.write_kv(head_of(node, place, head), node.slot, keys + head * head_dim,
                       values + head * head_dim);
    }
  });
}

void Attention::read(Batch& batch, Place place, Rows in, Rows out) const {
  Processor& processor = batch.processor;
  int group = heads / kv_heads;
  require(int64_t(batch.rows()) * heads <= kLargestSize, "the number of nodes is out of range");
  std::vector<Tile> tiles = tiles_of(batch, kv_heads, group);
  processor.reserve(kTile * attention_scratch(batch.slots, round_up(head_dim, kWidestVector)));
  processor.pool.run(int(tiles.size()), [&](int task, int thread) {
    auto [kv_head, begin, end] = tiles[task];
    Query queries[kTile];
    for (int query = begin; query < end; ++query) {
      int row = query / group, head = kv_head * group + query % group;
      const Node& node = batch.nodes[row];
      queries[query - begin] = {in[row] + head * query_stride(),
                                out[row] + head * head_dim,
                                {node.position(), node.trunk, node.branch.data()}};
    }
    processor.kernels.attend(head_of(batch.nodes[begin / group], place, kv_head), queries,
                             end - begin, scoring, processor.scratch(thread));
    for (const Query* query = queries; gated && query < queries + end - begin; ++query) {
      processor.kernels.activate(Activation::sigmoid, query->vector + head_dim, query->out,
                                 head_dim, query->out);
    }
  });
}

}  // namespace foretell
