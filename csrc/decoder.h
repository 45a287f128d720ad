// A stack of layers, as Python describes it. Nothing here knows a model's family.
#pragma once

#include <variant>

#include "dynamic_conv.h"
#include "experts.h"
#include "mixer.h"
#include "projection.h"

namespace foretell {

// The frame around a mixer or an activation f:
//   residual += scale * after(out(f(in(before(residual)))))
struct Block {
  std::optional<Norm> before;
  Projection in, out;
  std::optional<Norm> after;
  float scale;
  std::optional<DynamicConv> convolution = {};  // of what `in` takes, and of what `out` gives
};

// It is gated if `in` is twice as wide as `out` takes: the second half multiplies the activation.
struct FeedForward {
  Block block;
  Activation activation;
  std::optional<int> side_offset;  // or the side input, from this value on, multiplies it
};

// residual += scale * after(routed_after(experts(before(residual))) + gate * shared(residual))
struct Mixture {
  Norm before;
  std::optional<Norm> router_norm;  // in place of `before`, for the router
  Projection router;  // a logit for each expert, and perhaps one more for the shared expert's gate
  std::shared_ptr<Experts> experts;
  std::optional<Norm> routed_after;
  std::optional<FeedForward> shared;
  std::optional<Norm> after;
  float scale;
  std::optional<Expert> latent = {};  // if the experts are narrower: the way to them, and back
};

struct Layer {
  std::optional<Block> block;
  std::shared_ptr<Mixer> mixer;  // null, with no block, in a layer that only feeds forward
  std::vector<std::variant<FeedForward, Mixture>> feed_forwards;
  float scale;  // of the whole residual, at the layer's end
};

// A second input for each row, of which layers read their own parts:
//   norm(projection(hidden state that came in)) + what the caller gives
struct SideInput {
  Projection projection;
  Norm norm;
};

struct Output {
  Norm norm;
  Projection projection;
  float scale, cap;  // of the logits; a cap of 0 is none
};

// Taps besides those of layers: the final norm's input, and its output for just the scored rows.
constexpr int kBeforeNorm = -1, kScoredOutput = -2;

struct Inputs {
  const float* hidden;  // [rows][hidden()]
  const float* side;    // [rows][side_width()]
  size_t rows;
  // Layers whose incoming hidden states are wanted. One past the last is the final norm's output.
  std::vector<int> taps;
  const float* direct = nullptr;  // [rows][direct_width()]
  // [vocabulary()], if only some tokens need logits. Others may get the lowest possible.
  const bool* shortlist = nullptr;
};

struct Outputs {
  std::unique_ptr<float[]> logits;  // [scored rows][vocabulary()]
  std::unique_ptr<float[]> hidden;  // [taps][rows][hidden()]
};

class Decoder {
 public:
  // With a `lender` it has no caches of its own, and its layers share keys with the lender's.
  Decoder(std::shared_ptr<Processor>, std::optional<SideInput>, std::vector<Layer>, Output,
          const Decoder* lender = nullptr);

  int hidden() const { return output_.norm.size(); }
  int side_width() const { return side_ ? side_->projection.outputs() : 0; }
  // If the first mixer's projection is not as wide as the residual, the caller gives its input.
  int direct_width() const {
    const std::optional<Block>& first = layers_[0].block;
    return first && first->in.inputs() != hidden() ? first->in.inputs() : 0;
  }
  int vocabulary() const { return output_.projection.outputs(); }
  std::unique_ptr<Cache> new_cache() const { return std::make_unique<Cache>(processor_, blank_); }
  // What all its caches hold. Memory that they share counts once.
  size_t cache_bytes() const;

  // Runs the steps' nodes, and leaves them pending in their caches.
  Outputs forward(const std::vector<Step>&, const Inputs&);
  // Leaves a chain pending in a cache without running it. A row has the inputs of all the mixers
  // side by side, and may be changed.
  void write(Cache&, int count, Rows inputs);

 private:
  friend class Pass;

  void admit(const Block&, bool direct = false);
  void admit(const FeedForward&);
  void admit(const Mixture&);

  std::shared_ptr<Processor> processor_;
  std::optional<SideInput> side_;
  std::vector<Layer> layers_;
  Output output_;

  std::shared_ptr<States> blank_;
  bool borrows_;
  std::vector<Place> places_;  // of each layer's mixer, or of state -1
  int last_writer_ = 0;        // the last layer that adds to a cache
  int widest_;                 // the most inputs or outputs of any layer's projection

  Multiplier multiplier_;
  Buffer activations_, mixed_, convolved_, experts_scratch_;
};

}  // namespace foretell
