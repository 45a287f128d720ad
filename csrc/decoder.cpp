#include "decoder.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <set>

namespace foretell {

// One forward pass.
class Pass {
 public:
  Pass(Decoder& model, const std::vector<Step>& steps, const Inputs& inputs)
      : model_(model), inputs_(inputs), kernels_(model.processor_->kernels),
        hidden_(model.hidden()), batch_(*model.processor_, steps, model.borrows_) {
    size_t hidden = hidden_, side = model.side_width(), rows = inputs.rows;
    size_t wide = round_up(model.widest_, kWidestVector) + kWidestVector;  // off L1's 4 KiB stride
    float* memory = model.activations_.room_for<float>(rows * (2 * wide + hidden + side));
    in_ = {memory, wide};
    out_ = {in_[rows], wide};
    residual_ = {out_[rows], hidden};
    side_ = {residual_[rows], side};
    std::copy_n(inputs.hidden, rows * hidden, residual_.data);
    outputs_.hidden.reset(new float[inputs.taps.size() * rows * hidden]());
  }

  Outputs run() {
    if (model_.side_) compute_side_input(*model_.side_);
    int count = int(model_.layers_.size());
    for (int index = 0; index < count; ++index) {
      const Layer& layer = model_.layers_[index];
      tap(index, nullptr);
      if (layer.mixer) mix(*layer.block, *layer.mixer, index);
      for (const auto& each : layer.feed_forwards) {
        std::visit([&](const auto& block) { feed_forward(block, residual_); }, each);
      }
      scale(residual_, hidden_, layer.scale, 0);
    }
    tap(kBeforeNorm, nullptr);
    tap(count, &model_.output_.norm);
    drop_unscored();
    tap(kScoredOutput, &model_.output_.norm);
    compute_logits(model_.output_);
    batch_.finish();
    return std::move(outputs_);
  }

 private:
  template <class Task>
  void for_each_row(const Task& task) {
    batch_.processor.pool.run_rows(batch_.rows(), hidden_, task);
  }

  template <class MaybeNorm>
  void read_residual(const MaybeNorm& norm, int row, float* out) {
    if (norm) norm->apply(kernels_, residual_[row], hidden_, out);
    else std::copy_n(residual_[row], hidden_, out);
  }

  template <class MaybeNorm>
  void project_in(const MaybeNorm& norm, const Projection& projection, Rows out) {
    model_.multiplier_.apply(projection, batch_.rows(), in_, out, false,
                             [&](int row) { read_residual(norm, row, in_[row]); });
  }

  void project_in(const Block& block) {
    if (!block.convolution) return project_in(block.before, block.in, out_);
    size_t rows = batch_.rows(), hidden = hidden_, width = block.convolution->terms.outputs();
    Rows convolved{model_.convolved_.room_for<float>(rows * (hidden + width)), hidden};
    terms_ = {convolved[batch_.rows()], width};
    project_in(block.before, block.convolution->terms, terms_);
    model_.multiplier_.apply(block.in, batch_.rows(), convolved, out_, false, [&](int row) {
      block.convolution->apply(0, batch_, row, terms_[row], in_, convolved[row]);
    });
  }

  void project_direct(const Projection& projection) {
    size_t width = projection.inputs();
    model_.multiplier_.apply(projection, batch_.rows(), in_, out_, false, [&](int row) {
      std::copy_n(inputs_.direct + row * width, width, in_[row]);
    });
  }

  // Adds to `sum`. `fill(row)` computes in_[row], if nothing has yet.
  template <class Fill>
  void project_out(const Block& block, Rows sum, const Fill& fill) {
    bool direct = !block.after && block.scale == 1 && !block.convolution;
    model_.multiplier_.apply(block.out, batch_.rows(), in_, direct ? sum : out_, direct, fill);
    if (direct) return;
    for_each_row([&](int row) {
      float* own = block.convolution ? in_[row] : out_[row];
      if (block.convolution) block.convolution->apply(1, batch_, row, terms_[row], out_, own);
      if (block.after) block.after->apply(kernels_, own, hidden_, own);
      kernels_.add(own, hidden_, block.scale, sum[row]);
    });
  }

  void mix(const Block& block, const Mixer& mixer, int layer) {
    if (layer == 0 && model_.direct_width()) project_direct(block.in);
    else project_in(block);
    if (layer == model_.last_writer_ && !taps_after(layer) && !block.convolution) {
      mixer.write(batch_, model_.places_[layer], out_);
      drop_unscored();
      mixer.read(batch_, model_.places_[layer], out_, in_);
    } else {
      mixer.write_and_read(batch_, model_.places_[layer], out_, in_);
    }
    project_out(block, residual_, [](int) {});
  }

  void feed_forward(const FeedForward& settings, Rows sum) {
    const Block& block = settings.block;
    int inner = block.out.inputs();
    project_in(block);
    project_out(block, sum, [&](int row) {
      const float* factors = block.in.outputs() > inner ? out_[row] + inner : nullptr;
      if (settings.side_offset) factors = side_[batch_.nodes[row].index] + *settings.side_offset;
      kernels_.activate(settings.activation, out_[row], factors, inner, in_[row]);
    });
  }

  void feed_forward(const Mixture& mixture, Rows sum) {
    size_t rows = batch_.rows(), hidden = hidden_, width = mixture.router.outputs();
    Rows routed{model_.mixed_.room_for<float>(rows * (2 * hidden + width)), hidden};
    Rows shared{routed[batch_.rows()], hidden}, logits{shared[batch_.rows()], width};
    project_in(mixture.router_norm ? &*mixture.router_norm : &mixture.before, mixture.router,
               logits);
    if (mixture.router_norm)
      for_each_row([&](int row) { read_residual(&mixture.before, row, in_[row]); });
    Multiplier& multiplier = model_.multiplier_;
    const auto& latent = mixture.latent;
    if (latent) multiplier.apply(latent->in, batch_.rows(), in_, out_, false, [](int) {});
    mixture.experts->apply(batch_.processor, multiplier, model_.experts_scratch_, batch_.rows(),
                           logits, latent ? out_ : in_, latent ? out_ : routed);
    if (latent) multiplier.apply(latent->out, batch_.rows(), out_, routed, false, [](int) {});
    if (mixture.shared) {
      std::fill_n(shared.data, rows * hidden, 0.0f);
      feed_forward(*mixture.shared, shared);
    }
    for_each_row([&](int row) {
      float* total = routed[row];
      if (mixture.routed_after) mixture.routed_after->apply(kernels_, total, hidden_, total);
      bool gated = int(width) > mixture.experts->count();
      float gate = gated ? 1 / (1 + std::exp(-logits[row][width - 1])) : 1;
      if (mixture.shared) kernels_.add(shared[row], hidden_, gate, total);
      if (mixture.after) mixture.after->apply(kernels_, total, hidden_, total);
      kernels_.add(total, hidden_, mixture.scale, sum[row]);
    });
  }

  void scale(Rows rows, int width, float factor, float cap) {
    if (factor == 1 && !cap) return;
    batch_.processor.pool.run_rows(batch_.rows(), width,
                                   [&](int row) { kernels_.scale(rows[row], width, factor, cap); });
  }

  void compute_side_input(const SideInput& side) {
    int width = model_.side_width();
    model_.multiplier_.apply(side.projection, batch_.rows(), residual_, side_, false, [](int) {});
    for_each_row([&](int row) {
      side.norm.apply(kernels_, side_[row], width, side_[row]);
      kernels_.add(inputs_.side + size_t(row) * width, width, 1, side_[row]);
    });
  }

  void compute_logits(const Output& output) {
    size_t vocabulary = model_.vocabulary();
    outputs_.logits.reset(new float[batch_.rows() * vocabulary]);
    Rows logits{outputs_.logits.get(), vocabulary};
    if (!inputs_.shortlist || !output.projection.is_one_matrix() || !batch_.rows()) {
      project_in(&output.norm, output.projection, logits);
    } else {
      std::fill_n(logits.data, batch_.rows() * vocabulary, -std::numeric_limits<float>::infinity());
      std::vector<int> panels = shortlisted_panels();
      model_.multiplier_.apply({{&output.projection, 0, batch_.rows(), &panels}}, in_, logits,
                               false, [&](int row) { read_residual(&output.norm, row, in_[row]); });
    }
    scale(logits, int(vocabulary), output.scale, output.cap);
  }

  std::vector<int> shortlisted_panels() const {
    std::vector<int> panels;
    for (int first = 0, end = model_.vocabulary(); first < end; first += kPanel) {
      if (std::memchr(inputs_.shortlist + first, true, std::min(kPanel, end - first))) {
        panels.push_back(first / kPanel);
      }
    }
    return panels;
  }

  bool taps_after(int layer) const {
    return std::any_of(inputs_.taps.begin(), inputs_.taps.end(),
                       [&](int tap) { return tap > layer || tap == kBeforeNorm; });
  }

  void tap(int layer, const Norm* norm) {
    for (size_t i = 0; i < inputs_.taps.size(); ++i) {
      if (inputs_.taps[i] != layer) continue;
      Rows tapped{&outputs_.hidden[i * inputs_.rows * hidden_], size_t(hidden_)};
      for_each_row([&](int row) { read_residual(norm, row, tapped[batch_.nodes[row].index]); });
    }
  }

  // Once the caches have all that they keep of them, rows that need no logits are finished.
  void drop_unscored() {
    int kept = 0;
    for (int row = 0; row < batch_.rows(); ++row) {
      if (!batch_.nodes[row].scored) continue;
      if (kept < row) {
        std::copy_n(residual_[row], hidden_, residual_[kept]);
        std::copy_n(out_[row], out_.stride, out_[kept]);
        batch_.nodes[kept] = std::move(batch_.nodes[row]);
      }
      ++kept;
    }
    batch_.nodes.resize(kept);
  }

  Decoder& model_;
  const Inputs& inputs_;
  const Kernels& kernels_;
  const int hidden_;
  Batch batch_;
  Rows residual_, side_;
  Rows in_, out_;  // of a projection
  Rows terms_;     // of a block's convolution
  Outputs outputs_;
};

Decoder::Decoder(std::shared_ptr<Processor> processor, std::optional<SideInput> side,
                 std::vector<Layer> layers, Output output, const Decoder* lender)
    : processor_(std::move(processor)), side_(std::move(side)), layers_(std::move(layers)),
      output_(std::move(output)), blank_(lender ? lender->blank_ : std::make_shared<States>()),
      borrows_(lender), widest_(hidden()), multiplier_(*processor_) {
  require(!lender || lender->processor_ == processor_, "a lender must use the same processor");
  require(is_size(layers_.size()), "the number of layers is out of range");
  require(output_.projection.inputs() == hidden(), "the output layer has the wrong shape");
  require(
      !side_ || (side_->projection.inputs() == hidden() && side_width() % side_->norm.size() == 0),
      "the side input has the wrong shape");
  for (const auto& [block, mixer, feed_forwards, scale] : layers_) {
    for (const auto& each : feed_forwards)
      std::visit([this](const auto& own) { this->admit(own); }, each);
    if (!mixer && !block) {
      places_.push_back({-1, 0});
      continue;
    }
    require(mixer && block && mixer->inputs() == block->in.outputs() &&
                mixer->outputs() == block->out.inputs(),
            "a mixer does not fit its projections");
    require(!lender || !mixer->writes(), "a decoder that borrows caches cannot add to them");
    admit(*block, places_.empty());
    if (mixer->writes()) last_writer_ = int(places_.size());
    places_.push_back(mixer->claim(*blank_, lender ? lender->places_ : places_));
  }
}

// Checks a block's shape, and makes the activations wide enough for it.
void Decoder::admit(const Block& block, bool direct) {
  require((block.in.inputs() == hidden() || (direct && !block.before && !block.convolution)) &&
              block.out.outputs() == hidden(),
          "a layer's matrix has the wrong shape");
  for (const auto* norm : {&block.before, &block.after}) {
    require(!*norm || (*norm)->size() == hidden(), "a layer's norm has the wrong size");
  }
  require(!block.convolution || block.convolution->fits(hidden()),
          "a layer's convolution has the wrong shape");
  widest_ = std::max({widest_, block.in.inputs(), block.in.outputs(), block.out.inputs()});
}

void Decoder::admit(const FeedForward& settings) {
  const auto& [block, activation, offset] = settings;
  int inner = block.out.inputs();
  require(block.in.outputs() == inner || (block.in.outputs() == 2 * inner && !offset),
          "a feed-forward block has the wrong shape");
  require(!offset || (*offset >= 0 && *offset <= side_width() - inner),
          "a feed-forward block reads past the side input");
  admit(block);
}

void Decoder::admit(const Mixture& mixture) {
  const auto& [before, router_norm, router, experts, routed_after, shared, after, scale, latent] =
      mixture;
  int width = latent ? latent->in.outputs() : hidden();
  require(experts && experts->hidden() == width && router.inputs() == hidden() &&
              (router.outputs() == experts->count() || router.outputs() == experts->count() + 1),
          "a mixture of experts has the wrong shape");
  for (const std::optional<Norm>& norm :
       {std::optional(before), router_norm, routed_after, after}) {
    require(!norm || norm->size() == hidden(), "a layer's norm has the wrong size");
  }
  if (shared) admit(*shared);
  if (!latent) return;
  require(latent->out.inputs() == width, "a mixture of experts has the wrong shape");
  admit(Block{{}, latent->in, latent->out, {}, 1});
}

size_t Decoder::cache_bytes() const {
  if (borrows_) return 0;
  size_t bytes = 0;
  for (const auto& state : *blank_) bytes += state->total_bytes();
  return bytes;
}

Outputs Decoder::forward(const std::vector<Step>& steps, const Inputs& inputs) {
  std::set<const Cache*> caches;
  size_t nodes = 0;
  for (const auto& [cache, parents, scored] : steps) {
    require(cache && cache->blank == blank_, "a cache belongs to another model");
    require(caches.insert(cache).second, "a cache appears twice in one pass");
    require(scored >= 0 && size_t(scored) <= parents.size(), "only new nodes can be scored");
    nodes += parents.size();
  }
  require(nodes == inputs.rows, "every node needs one hidden state");
  require(is_size(nodes), "the number of nodes is out of range");
  for (int tap : inputs.taps) {
    require(tap >= kScoredOutput && tap <= int(layers_.size()), "a tap names no layer");
  }
  std::lock_guard lock(processor_->mutex);
  return Pass(*this, steps, inputs).run();
}

void Decoder::write(Cache& cache, int count, Rows inputs) {
  require(!borrows_ && cache.blank == blank_, "a cache belongs to another model");
  require(is_size(count), "the number of nodes is out of range");
  size_t width = 0;
  for (const Layer& layer : layers_) width += layer.mixer ? layer.mixer->inputs() : 0;
  require(inputs.stride == width, "the rows do not fit the mixers");
  std::vector<Step> steps{{&cache, std::vector<int>(count), 0}};
  std::iota(steps[0].parents.begin(), steps[0].parents.end(), -1);
  std::lock_guard lock(processor_->mutex);
  Batch batch(*processor_, steps, false);
  for (size_t index = 0; index < layers_.size(); ++index) {
    if (!layers_[index].mixer) continue;
    layers_[index].mixer->write(batch, places_[index], inputs);
    inputs.data += layers_[index].mixer->inputs();
  }
  batch.finish();
}

}  // namespace foretell
