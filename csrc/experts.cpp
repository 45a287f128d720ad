#include "experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace foretell {

Experts::Experts(std::vector<Expert> experts, Activation activation, Routing routing)
    : experts_(std::move(experts)), activation_(activation), routing_(std::move(routing)) {
  require(routing_.active > 0 && routing_.active <= count(), "the active experts are out of range");
  require(routing_.biases.size() == experts_.size() && routing_.scales.size() == experts_.size(),
          "each expert needs a bias and a scale");
  int inner = experts_[0].out.inputs(), width = experts_[0].in.outputs();
  require(width == inner || width == 2 * inner, "an expert has the wrong shape");
  for (const auto& [in, out] : experts_) {
    require(in.inputs() == hidden() && in.outputs() == width && out.inputs() == inner &&
                out.outputs() == hidden(),
            "an expert has the wrong shape");
  }
}

// From a row of logits, which it overwrites.
void Experts::choose(float* scores, Choice* choices) const {
  float top = *std::max_element(scores, scores + count()), all = 0, chosen = 0;
  for (float* score = scores; score < scores + count(); ++score) {
    all += * score = routing_.sigmoid ? 1 / (1 + std::exp(-*score)) : std::exp(*score - top);
  }
  for (Choice* choice = choices; choice < choices + routing_.active; ++choice) {
    int best = 0;
    auto merit = [&](int expert) { return scores[expert] + routing_.biases[expert]; };
    for (int expert = 1; expert < count(); ++expert)
      best = merit(expert) > merit(best) ? expert : best;
    *choice = {best, scores[best], 0};
    chosen += scores[best];
    scores[best] = -INFINITY;
  }
  float sum = routing_.normalize ? chosen + routing_.epsilon : routing_.sigmoid ? 1 : all;
  for (Choice* choice = choices; choice < choices + routing_.active; ++choice) {
    choice->weight *= routing_.scales[choice->expert] / sum;
  }
}

void Experts::apply(Processor& processor, Multiplier& multiplier, Buffer& scratch, int rows,
                    Rows logits, Rows in, Rows out) const {
  if (!rows) return;
  int active = routing_.active, inner = experts_[0].out.inputs();
  require(is_size(int64_t(rows) * active), "the number of nodes is out of range");
  std::vector<Choice> choices(rows * active);
  processor.pool.run(rows, [&](int row, int) { choose(logits[row], &choices[row * active]); });

  std::vector<int> sorted(choices.size());
  std::iota(sorted.begin(), sorted.end(), 0);
  std::sort(sorted.begin(), sorted.end(),
            [&](int a, int b) { return choices[a].expert < choices[b].expert; });
  std::vector<Job> ups, downs;
  for (int slot = 0; slot < int(sorted.size()); ++slot) {
    const Expert& expert = experts_[choices[sorted[slot]].expert];
    choices[sorted[slot]].slot = slot;
    if (ups.empty() || ups.back().projection != &expert.in) {
      ups.push_back({&expert.in, slot, 0});
      downs.push_back({&expert.out, slot, 0});
    }
    downs.back().count = ++ups.back().count;
  }

  size_t wide = round_up(std::max(hidden(), 2 * inner), kWidestVector) + kWidestVector;
  Rows before{scratch.room_for<float>(2 * choices.size() * wide), wide},
      after{before[int(choices.size())], wide};
  multiplier.apply(ups, before, after, false, [&](int slot) {
    std::copy_n(in[sorted[slot] / active], hidden(), before[slot]);
  });
  multiplier.apply(downs, before, after, false, [&](int slot) {
    const float* factors = experts_[0].in.outputs() > inner ? after[slot] + inner : nullptr;
    processor.kernels.activate(activation_, after[slot], factors, inner, before[slot]);
  });
  processor.pool.run(rows, [&](int row, int) {
    std::fill_n(out[row], hidden(), 0.0f);
    for (int rank = 0; rank < active; ++rank) {
      const Choice& choice = choices[row * active + rank];
      processor.kernels.add(after[choice.slot], hidden(), choice.weight, out[row]);
    }
  });
}

}  // namespace foretell
