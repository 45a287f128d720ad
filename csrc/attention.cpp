#include "attention.h"

#include <algorithm>

#include "kv_pages.h"

namespace foretell {
namespace {

// Queries that attend together: more than a tree has, and few enough for their scores to stay in
// the processor's cache.
constexpr int kTile = 48;

// With fewer tiles than this for each thread, each span of a tile becomes a task of its own.
constexpr int kTilesPerThread = 4;

// A run of one cache's queries, counted over (row, query head of the key-value head).
struct Tile {
  int kv_head, begin, end;
  int first_span, spans;  // that any of them sees
  int first_task;         // if spans are tasks
  bool whole;             // it has all of that cache's queries
};

Head head_of(const Node& node, Place place, int kv_head) {
  return static_cast<KVPages&>(node.cache->state(place.state)).head(place.index + kv_head);
}

Lineage lineage_of(const Node& node, bool causal) {
  if (causal) return {node.position(), node.trunk, node.branch.data()};
  return {node.last, node.last + 1, nullptr, node.last - node.position()};
}

std::vector<Tile> tiles_of(const Batch& batch, int kv_heads, int group, int window, bool causal) {
  std::vector<Tile> tiles;
  int tasks = 0;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (int row = 0, end = 0; row < batch.rows(); row = end) {
      while (end < batch.rows() && batch.nodes[end].cache == batch.nodes[row].cache) ++end;
      for (int query = row * group; query < end * group; query += kTile) {
        int last = std::min(query + kTile, end * group), lowest = kLargestSize, highest = 0;
        for (int own = query / group; own <= (last - 1) / group; ++own) {
          lowest = std::min(lowest, batch.nodes[own].position());
          highest = std::max(highest, lineage_of(batch.nodes[own], causal).position);
        }
        int first = window ? std::max(0, lowest + 1 - window) / kSpan : 0;
        tiles.push_back({kv_head, query, last, first, highest / kSpan + 1 - first, tasks,
                         (end - row) * group <= kTile});
        tasks += tiles.back().spans;
      }
    }
  }
  return tiles;
}

// One query's softmax over the spans so far. They are always added in order.
struct Running {
  float top = 0, sum = 0;

  void add(const Kernels& kernels, const float* partial, int dim, int width, float* out) {
    float own_top = partial[width], own_sum = partial[width + 1];
    if (own_sum == 0) return;
    if (sum == 0) {
      std::copy_n(partial, dim, out);
      *this = {own_top, own_sum};
      return;
    }
    float higher = std::max(top, own_top);
    float old = std::exp(top - higher), own = std::exp(own_top - higher);
    kernels.scale(out, dim, old, 0);
    kernels.add(partial, dim, own, out);
    *this = {higher, sum * old + own_sum * own};
  }
};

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
  require(gate != Gate::each_value || (!growth && (!query_norm || query_norm->size() == head_dim)),
          "gated queries are normalized a head at a time, and do not grow");
  require(sinks.empty() || int(sinks.size()) == heads, "each head needs a sink");
  require(scoring.window == 0 || is_size(scoring.window), "a window is out of range");
  require(
      cache_format == Format::f32 || cache_format == Format::f16 || cache_format == Format::int8,
      "keys and values are held in f32, f16 or int8");
  require(growth_period > 0, "the period of the queries' growth must be positive");
}

Place Attention::claim(States& states, const std::vector<Place>& earlier) const {
  auto pages_at = [&](size_t index) {
    auto* pages = index < states.size() ? dynamic_cast<KVPages*>(states[index].get()) : nullptr;
    return pages && pages->window == scoring.window && pages->format == cache_format ? pages
                                                                                     : nullptr;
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
    states.push_back(std::make_unique<KVPages>(scoring.window, cache_format));
  }
  return {int(state), pages_at(state)->add_heads(kv_heads, head_dim)};
}

// Applies the norms that span all the heads, and returns the rows' angles.
Rows Attention::begin_writing(Batch& batch, Rows in) const {
  if (spans_heads(query_norm) || spans_heads(key_norm) || spans_heads(value_norm)) {
    batch.processor.pool.run_rows(batch.rows(), inputs(), [&](int row) {
      auto normalize = [&](const std::optional<Norm>& norm, float* values) {
        if (spans_heads(norm)) norm->apply(batch.processor.kernels, values, norm->size(), values);
      };
      normalize(query_norm, in[row]);
      if (!writes()) return;
      normalize(key_norm, in[row] + heads * query_stride());
      normalize(value_norm, in[row] + heads * query_stride() + kv_heads * head_dim);
    });
  }
  return rope ? batch.angles(*rope) : Rows{};
}

// Prepares the queries that share a key-value head, and stores its key and value.
void Attention::write_head(const Batch& batch, Place place, Rows in, Rows angles, int kv_head,
                           int row) const {
  const Kernels& kernels = batch.processor.kernels;
  const Node& node = batch.nodes[row];
  auto normalize = [&](const std::optional<Norm>& norm, float* values) {
    if (norm && !spans_heads(norm)) norm->apply(kernels, values, head_dim, values);
  };
  auto rotate = [&](float* values) {
    if (!rope) return;
    kernels.rotate(values, angles[node.index], angles[node.index] + rope->size() / 2,
                   rope->size() / 2);
  };
  for (int group = heads / kv_heads, head = 0; head < group; ++head) {
    float* query = in[row] + (kv_head * group + head) * query_stride();
    normalize(query_norm, query);
    rotate(query);
    if (!growth) continue;
    kernels.scale(query, head_dim, 1 + growth * std::log(1.0f + node.position() / growth_period),
                  0);
  }
  if (!writes()) return;
  float* key = in[row] + heads * query_stride() + kv_head * head_dim;
  float* value = key + kv_heads * head_dim;
  normalize(key_norm, key);
  rotate(key);
  normalize(value_norm, value);
  kernels.write_kv(head_of(node, place, kv_head), node.slot, key, value);
}

// Neighbouring slots' keys share cache lines, so threads take different heads rather than rows.
void Attention::write(Batch& batch, Place place, Rows in) const {
  Rows angles = begin_writing(batch, in);
  int runs = round_up(batch.rows(), kPage) / kPage;
  batch.processor.pool.run(kv_heads * runs, [&](int task, int) {
    int first = task % runs * kPage, end = std::min(batch.rows(), first + kPage);
    for (int row = first; row < end; ++row) write_head(batch, place, in, angles, task / runs, row);
  });
}

void Attention::attend(Batch& batch, Place place, Rows in, Rows out, bool written) const {
  Processor& processor = batch.processor;
  int group = heads / kv_heads;
  require(int64_t(batch.rows()) * heads <= kLargestSize, "the number of nodes is out of range");
  std::vector<Tile> tiles = tiles_of(batch, kv_heads, group, scoring.window, causal);
  if (tiles.empty()) return;
  const Kernels& kernels = processor.kernels;
  int width = round_up(head_dim, kWidestVector),
      tasks = tiles.back().first_task + tiles.back().spans;
  size_t most_queries = std::min(kTile, batch.rows() * group),
         partials = most_queries * (width + 2);
  processor.reserve(partials + most_queries * attention_scratch(batch.slots, width));
  auto head = [&](const Tile& tile, int query) { return tile.kv_head * group + query % group; };

  auto attend_span = [&](const Tile& tile, int span, int thread, float* partial) {
    Query queries[kTile];
    for (int query = tile.begin; query < tile.end; ++query) {
      const Node& node = batch.nodes[query / group];
      queries[query - tile.begin] = {in[query / group] + head(tile, query) * query_stride(),
                                     lineage_of(node, causal)};
    }
    kernels.attend(head_of(batch.nodes[tile.begin / group], place, tile.kv_head), queries,
                   tile.end - tile.begin, scoring, tile.first_span + span,
                   processor.scratch(thread) + partials, partial);
    return partial;
  };
  auto combine = [&](const Tile& tile, const auto& partial_of) {
    auto out_of = [&](int query) { return out[query / group] + head(tile, query) * head_dim; };
    Running running[kTile];
    for (int span = 0; span < tile.spans; ++span) {
      const float* partial = partial_of(span);
      for (int query = tile.begin; query < tile.end; ++query, partial += width + 2) {
        running[query - tile.begin].add(kernels, partial, head_dim, width, out_of(query));
      }
    }
    for (int query = tile.begin; query < tile.end; ++query) {
      auto [top, sum] = running[query - tile.begin];
      const float* row = in[query / group];
      int own = head(tile, query);
      if (!sinks.empty()) sum += std::exp(sinks[own] - top);
      if (gate == Gate::each_head) sum *= 1 + std::exp(-row[values_end() + own]);
      kernels.scale(out_of(query), head_dim, 1 / sum, 0);
      if (gate != Gate::each_value) continue;
      const float* logits = row + own * query_stride() + head_dim;
      kernels.activate(Activation::sigmoid, logits, out_of(query), head_dim, out_of(query));
    }
  };

  int count = int(tiles.size());
  bool by_tile = tasks == count || count >= kTilesPerThread * processor.pool.size();
  // A task that is alone in reading a head's new keys and values can write them itself.
  bool fused = !written && by_tile &&
               std::all_of(tiles.begin(), tiles.end(), [](const Tile& own) { return own.whole; });
  Rows angles = fused ? begin_writing(batch, in) : Rows{};
  if (!written && !fused) write(batch, place, in);
  if (by_tile) {
    return processor.pool.run(count, [&](int index, int thread) {
      const Tile& tile = tiles[index];
      for (int row = tile.begin / group; fused && row < tile.end / group; ++row) {
        write_head(batch, place, in, angles, tile.kv_head, row);
      }
      combine(tile,
              [&](int span) { return attend_span(tile, span, thread, processor.scratch(thread)); });
    });
  }
  // Whichever thread finishes a tile's last span combines them all.
  float* all = processor.shared.room_for<float>(tasks * partials);
  std::vector<std::atomic<int>> finished(tiles.size());
  processor.pool.run(tasks, [&](int task, int thread) {
    auto starts_later = [](int own, const Tile& tile) { return own < tile.first_task; };
    size_t index =
        std::upper_bound(tiles.begin(), tiles.end(), task, starts_later) - tiles.begin() - 1;
    const Tile& tile = tiles[index];
    attend_span(tile, task - tile.first_task, thread, all + task * partials);
    if (++finished[index] < tile.spans) return;
    combine(tile, [&](int span) { return all + (tile.first_task + span) * partials; });
  });
}

}  // namespace foretell
