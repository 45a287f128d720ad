// Recurrent mixers whose heads each hold a matrix, which every token decays and adds to.
#pragma once

#include <cmath>

#include "recurrent.h"

namespace foretell {

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// The share of a state that is left. A tiny one becomes 0, since subnormal products are slow.
inline float decay_over(float time, float rate) {
  return rate * time < -40 ? 0 : std::exp(rate * time);
}

// A subclass gives one token's step. Prompts, trees and the replay of a path all take that step.
class LinearAttention : public Recurrent {
 public:
  using Recurrent::Recurrent;

  size_t memory() const override { return tasks() * state_floats(); }
  void read(Batch&, Place, Rows in, Rows out) const override;
  void replay(const Kernels&, const History&, const std::vector<int>& path, int task,
              float* scratch) const override;

 private:
  // Of one task's heads.
  virtual size_t state_floats() const = 0;
  // `to` may be `from`. `in` and `out` are the node's rows, or null if only the state is wanted.
  virtual void step(const Kernels&, const History&, int node, int task, const float* from,
                    float* to, const float* in, float* out, float* scratch) const = 0;
};

}  // namespace foretell
