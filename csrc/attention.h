// Grouped-query attention. A row comes in as its queries, then its keys, then its values.
#pragma once

#include <optional>

#include "mixer.h"

namespace foretell {

// Where a row has the logits of sigmoid gates on the heads' outputs.
enum class Gate {
  none,
  each_value,  // after each query, one for each of its values
  each_head,   // at the row's end, one for each head
};

struct AttentionSettings {
  int heads, kv_heads, head_dim;
  Scoring scoring;
  std::shared_ptr<Rope> rope;  // or null
  // Each is over one head, or over all of them at once.
  std::optional<Norm> query_norm, key_norm, value_norm;
  // Queries are multiplied by 1 + growth * ln(1 + floor(position / growth_period)).
  float growth;
  int growth_period;
  // An earlier layer whose keys and values it reads. A row is then only its queries.
  std::optional<int> shared_layer;
  Format cache_format;
  Gate gate = Gate::none;
  // For each head, or none: a score that takes part in the softmax, and has no value.
  std::vector<float> sinks = {};
  bool causal = true;  // or else a query sees all the pending nodes, which should be a chain
};

class Attention : public Mixer, private AttentionSettings {
 public:
  explicit Attention(AttentionSettings);

  int inputs() const override { return values_end() + (gate == Gate::each_head ? heads : 0); }
  int outputs() const override { return heads * head_dim; }

  Place claim(States&, const std::vector<Place>& earlier) const override;
  bool writes() const override { return !shared_layer; }

  void write(Batch&, Place, Rows in) const override;
  void read(Batch& batch, Place place, Rows in, Rows out) const override {
    attend(batch, place, in, out, true);
  }
  void write_and_read(Batch& batch, Place place, Rows in, Rows out) const override {
    attend(batch, place, in, out, false);
  }

 private:
  int query_stride() const { return gate == Gate::each_value ? 2 * head_dim : head_dim; }
  int values_end() const {
    return heads * query_stride() + (writes() ? 2 * kv_heads * head_dim : 0);
  }
  bool spans_heads(const std::optional<Norm>& norm) const {
    return norm && norm->size() > head_dim;
  }

  Rows begin_writing(Batch&, Rows in) const;
  void write_head(const Batch&, Place, Rows in, Rows angles, int kv_head, int row) const;
  void attend(Batch&, Place, Rows in, Rows out, bool written) const;
};

}  // namespace foretell
