#include "vocabulary.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "checks.h"
#include "noise.h"

namespace foretell {
namespace {

constexpr float kNone = -std::numeric_limits<float>::infinity();

using Ranked = std::pair<float, int>;  // the negated score and the token, so that best sorts first

// In double, so that the uniform lies strictly inside (0, 1).
double gumbel(int token, uint64_t key) {
  return -std::log(-std::log((noise_bits(uint32_t(token), key) + 0.5) * 0x1p-32));
}

// Calls `score` only for tokens whose bound could put them among the best.
template <class Score>
std::vector<Ranked> best(const Logits& bounds, int most, float threshold, Score score) {
  std::vector<Ranked> heap;
  for (int token = 0;; ++token) {
    token = bounds.kernels.find_above(bounds.values, token, bounds.count, threshold);
    if (token == bounds.count) break;
    float value = score(token);
    if (!(value > threshold)) continue;
    if (int(heap.size()) == most) {
      std::pop_heap(heap.begin(), heap.end());
      heap.pop_back();
    }
    heap.emplace_back(-value, token);
    std::push_heap(heap.begin(), heap.end());
    if (int(heap.size()) == most) threshold = -heap.front().first;
  }
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

std::vector<Ranked> highest(const Logits& logits, int most, float floor) {
  return best(logits, most, std::nextafter(floor, kNone),
              [&](int token) { return logits.values[token]; });
}

// The nucleus is nearly always a few tokens, so it is sought in a widening band below the top.
float nucleus(const Logits& logits, const Filter& filter, float top, float floor) {
  float scale = 1 / filter.temperature;
  double needed =
      filter.top_p * logits.kernels.sum_exp(logits.values, logits.count, top, scale, floor);
  for (float depth = 4; depth <= 64; depth *= 2) {
    double mass = 0;
    float edge = std::max(floor, top - depth * filter.temperature);
    for (auto [negated, token] : highest(logits, logits.count, edge)) {
      mass += std::exp((-negated - top) * scale);
      if (mass >= needed) return -negated;
    }
  }
  return floor;
}

}  // namespace

float Logits::log_sum_exp() const {
  float top = kernels.maximum(values, count);
  return top + std::log(kernels.sum_exp(values, count, top, 1, kNone));
}

float Logits::cutoff(const Filter& filter) const {
  float floor = kNone;
  if (filter.top_k > 0 && filter.top_k < count) {
    std::vector<Ranked> kept = highest(*this, filter.top_k, kNone);
    if (!kept.empty()) floor = -kept.back().first;
  }
  if (filter.top_p >= 1 && filter.min_p <= 0) return floor;
  float top = kernels.maximum(values, count);
  if (filter.top_p < 1) floor = nucleus(*this, filter, top, floor);
  return std::max(floor, top + filter.temperature * std::log(filter.min_p));
}

std::pair<std::vector<int>, std::vector<float>> Logits::rank(const Filter& filter, uint64_t key,
                                                             int most) const {
  require(most > 0, "at least one token must be asked for");
  std::vector<Ranked> ranked;
  if (filter.temperature > 0) {
    float floor = cutoff(filter);
    std::unique_ptr<float[]> bounds(new float[count]);
    kernels.bound_noisy(values, count, floor, filter.temperature, key, bounds.get());
    ranked = best({kernels, bounds.get(), count}, most, kNone, [&](int token) {
      return float(values[token] + filter.temperature * gumbel(token, key));
    });
  } else {
    ranked = highest(*this, most, kNone);
  }
  std::pair<std::vector<int>, std::vector<float>> result;
  for (auto [negated, token] : ranked) {
    result.first.push_back(token);
    result.second.push_back(-negated);
  }
  return result;
}

}  // namespace foretell
