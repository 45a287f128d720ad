// Mixers that fold the past into a state of fixed size, which cannot be cut back.
//
// A pass leaves that state alone. It stores each pending node's inputs, and walks the tree on
// scratch copies; keep() then replays the accepted path. Earlier lengths are reached only through
// checkpoints.
#pragma once

#include "mixer.h"

namespace foretell {

class Recurrence;

// One layer's view of one sequence.
struct History {
  const Recurrence& state;
  int layer;
  const std::vector<int>& parents;  // of the pending nodes

  // What the layer stored of a node or, `back` tokens before it, of its ancestor or a kept token.
  const float* inputs(int node, int back = 0) const;
  float* memory() const;
};

// A causal convolution of each channel by itself.
class Convolution {
 public:
  // `weights` are [channel][tap], with the oldest token's tap first.
  Convolution(const std::vector<float>& weights, std::vector<float> bias, int taps);

  int channels() const { return int(bias_.size()); }
  int taps() const { return taps_; }
  // For `count` channels from `first` on.
  void apply(const Kernels&, const History&, int node, int first, int count, float* out) const;

 private:
  std::vector<float> weights_, bias_;  // [tap][channel]
  int taps_;
};

class Recurrent : public Mixer, public std::enable_shared_from_this<Recurrent> {
 public:
  explicit Recurrent(Convolution convolution) : convolution(std::move(convolution)) {}

  Place claim(States&, const std::vector<Place>& earlier) const override;
  bool writes() const override { return true; }

  // Floats that it stores for a pending node. They begin with the convolution's channels.
  virtual int stored() const { return convolution.channels(); }
  // Floats of state besides the convolution's last inputs, and the tasks that update them.
  virtual size_t memory() const { return 0; }
  virtual int tasks() const { return 0; }
  virtual size_t scratch() const { return 0; }
  virtual void replay(const Kernels&, const History&, const std::vector<int>&, int, float*) const {}

  const Convolution convolution;

 protected:
  static float* stored_inputs(const Node&, Place);
  static History history(const Batch&, const Node&, Place);
};

// The state of all of a decoder's recurrent layers.
class Recurrence : public State {
 public:
  // Returns the layer's index. Layers are added before anything is allocated.
  int add_layer(std::shared_ptr<const Recurrent>);
  float* inputs(int layer, int node) const;
  // The convolution's input `back` tokens before the first pending node, from 1 on.
  float* window(int layer, int back) const;
  float* memory(int layer) const;

  size_t bytes() const override;
  size_t growth(int begin, int end) const override;
  void reserve(int begin, int end) override;
  void keep(Processor&, int length, const std::vector<int>& path) override;
  int reusable(int length) const override;
  void checkpoint(int length) override;
  void truncate(int length) override;
  std::unique_ptr<State> fork(int length) const override;
  std::vector<int> blocks(int length) const override;
  size_t block_bytes() const override { return sizeof(float) * state_floats_; }
  void copy_block(int begin, int length, uint8_t* out) const override;
  void adopt_block(int begin, std::shared_ptr<CountedBuffer>) override;

 private:
  using Shared = std::shared_ptr<CountedBuffer>;

  struct Layer {
    std::shared_ptr<const Recurrent> mixer;
    size_t inputs_at, state_at;  // floats into a node's inputs, and into a snapshot
  };

  void own_current();

  std::vector<Layer> layers_;
  size_t node_floats_ = 0, state_floats_ = 0;
  int length_ = 0;
  Shared current_;                     // null before the first token; copied on write
  std::map<int, Shared> checkpoints_;  // by length
  std::vector<Shared> pages_;          // of pending nodes' inputs
};

}  // namespace foretell
