// Activations, and the norms over them.
#pragma once

#include <vector>

#include "checks.h"
#include "kernels.h"

namespace foretell {

// A view of floats as [row][stride].
struct Rows {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

// RMSNorm or, with a bias, LayerNorm.
class Norm {
 public:
  Norm(std::vector<float> weights, std::vector<float> bias, float epsilon)
      : weights_(std::move(weights)), bias_(std::move(bias)), epsilon_(epsilon) {
    require(is_size(weights_.size()) && (bias_.empty() || bias_.size() == weights_.size()),
            "a norm has the wrong size");
  }

  int size() const { return int(weights_.size()); }

  // Normalizes each run of size() among `count` values. `out` may be `values`.
  void apply(const Kernels& kernels, const float* values, int count, float* out) const {
    for (int at = 0; at < count; at += size()) {
      kernels.normalize(values + at, weights_.data(), bias_.empty() ? nullptr : bias_.data(),
                        size(), epsilon_, out + at);
    }
  }

 private:
  std::vector<float> weights_, bias_;
  float epsilon_;
};

}  // namespace foretell
