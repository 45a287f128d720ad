// The vocabulary-wide part of sampling, on one row of logits.
#pragma once

#include <utility>
#include <vector>

#include "kernels.h"

namespace foretell {

struct Filter {
  float temperature;  // 0 is greedy
  int top_k;          // 0 keeps all
  float top_p, min_p;
};

struct Logits {
  const Kernels& kernels;
  const float* values;
  int count;

  float log_sum_exp() const;

  // The lowest logit that survives top-k, top-p and min-p. Its ties survive too.
  float cutoff(const Filter&) const;

  // The `most` surviving tokens with the highest logit + temperature * noise, and those scores.
  // Best first; a tie goes to the lower id.
  std::pair<std::vector<int>, std::vector<float>> rank(const Filter&, uint64_t key, int most) const;
};

}  // namespace foretell
