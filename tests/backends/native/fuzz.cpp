// Seeded random shapes, trees and cache operations, for the sanitizers. Every node's logits must
// equal those of its text run as one chain on an empty cache.
#include <algorithm>
#include <cstdio>
#include <random>
#include <thread>

#include "attention.h"
#include "decoder.h"
#include "delta_net.h"
#include "mamba.h"
#include "short_conv.h"
#include "vocabulary.h"

using namespace foretell;
using Floats = std::vector<float>;
using Text = std::vector<int>;

namespace {

constexpr int kTokens = 7;
constexpr Format kFormats[] = {Format::f32,  Format::f16,  Format::bf16,
                               Format::int8, Format::int4, Format::compact,
                               Format::q4k,  Format::q5k,  Format::q6k};

std::atomic<int> failures{0};

struct Sequence {
  std::unique_ptr<Cache> cache;
  Text text;
};

class Trial {
 public:
  Trial(std::shared_ptr<Processor> processor, unsigned seed)
      : seed_(seed), random_(seed), processor_(std::move(processor)), hidden_(pick(1, 70)),
        embeddings_(floats(kTokens * hidden_, 1)), model_(decoder()) {}

  void run() {
    std::vector<Sequence> sequences;
    sequences.push_back({model_.new_cache(), {}});
    for (int round = 0; round < 12; ++round) {
      auto& [cache, text] = sequences[pick(0, int(sequences.size()) - 1)];
      int length = cache->reusable(pick(0, cache->length())), operation = pick(0, 5);
      if (operation == 0) cache->checkpoint();
      if (operation == 1) cache->truncate(length), text.resize(length);
      if (operation > 1 && operation < 4 && sequences.size() < 3) {
        sequences.push_back({cache->fork(length), {text.begin(), text.begin() + length}});
      }
      pass(sequences);
      for (const Sequence& sequence : sequences) check_reusable(*sequence.cache);
    }
    sequences.clear();
    expect(model_.cache_bytes() == 0, "freeing every page");
  }

 private:
  int pick(int low, int high) { return low + int(random_() % unsigned(high - low + 1)); }

  Floats floats(size_t count, float size) {
    Floats values(count);
    for (float& value : values) value = size * (random_() / 0x1p31f - 1);
    return values;
  }

  void expect(bool passed, const char* what) {
    if (!passed) std::printf("%s, seed %u: %s failed\n", processor_->kernels.name, seed_, what);
    failures += !passed;
  }

  // Of one or two matrices, each in any format.
  Projection projection(int outputs, int inputs) {
    std::vector<Linear> parts;
    int first = pick(1, outputs);
    for (int rows : {first, outputs - first}) {
      if (!rows) continue;
      Floats weights = floats(rows * inputs, 0.2f);
      auto matrix =
          std::make_shared<Matrix>(*processor_, reinterpret_cast<uint8_t*>(weights.data()), rows,
                                   inputs, Format::f32, kFormats[pick(0, 8)]);
      parts.push_back({matrix, floats(rows * pick(0, 1), 0.1f), {}});
    }
    return Projection(parts);
  }

  Norm norm() { return {floats(hidden_, 1), floats(hidden_ * pick(0, 1), 0.1f), 1e-5f}; }

  Convolution convolution(int channels) {
    int taps = pick(2, 4);
    return {floats(channels * taps, 1), floats(channels * pick(0, 1), 0.1f), taps};
  }

  std::shared_ptr<Mixer> mixer() {
    int kind = pick(0, 4), heads = pick(1, 2), group = pick(1, 5), dim = 2 * pick(1, 20);
    if (kind == 0) return std::make_shared<ShortConv>(convolution(dim));
    if (kind == 1) {
      int values = heads * group, width = pick(1, 70);
      DeltaSettings settings{heads,
                             dim,
                             values,
                             Floats(values, -0.3f),
                             floats(values, 1),
                             {floats(width, 1), {}, 1e-5f},
                             bool(pick(0, 1)),
                             {}};
      return std::make_shared<DeltaNet>(convolution(2 * heads * dim + values * width), settings);
    }
    if (kind == 2) {
      int all = heads * group, width = pick(1, 70);
      std::vector<Norm> norms(heads, {floats(group * width, 1), {}, 1e-5f});
      MambaSettings settings{width, dim, Floats(all, -0.3f), floats(all, 1), floats(all, 1), norms};
      return std::make_shared<Mamba>(convolution(2 * heads * dim + all * width), settings);
    }
    AttentionSettings settings{};
    settings.kv_heads = heads;
    settings.heads = heads * group;
    settings.head_dim = dim;
    settings.scoring = {0.3f, 2.0f * pick(0, 1), pick(0, 1) * pick(1, 80)};
    settings.rope = std::make_shared<Rope>(Rope{floats(pick(1, dim / 2), 1), 1});
    settings.growth_period = 1;
    settings.cache_format = seed_ % 3 == 0   ? Format::f32
                            : seed_ % 3 == 1 ? Format::f16
                                             : Format::int8;
    settings.gate = Gate(pick(0, 2));
    settings.sinks = floats(settings.heads * pick(0, 1), 2);
    return std::make_shared<Attention>(settings);
  }

  Layer layer() {
    std::shared_ptr<Mixer> own = mixer();
    int inner = pick(1, 140), count = pick(1, 5);
    Block mixing{
        norm(), projection(own->inputs(), hidden_), projection(hidden_, own->outputs()), {}, 1};
    Block feeding{norm(), projection(inner * pick(1, 2), hidden_), projection(hidden_, inner),
                  norm(), 0.5f};
    FeedForward dense{feeding, Activation(pick(0, 4)), {}};
    if (pick(0, 5) == 0) return {{}, nullptr, {dense}, 1};
    if (pick(0, 1)) return {mixing, own, {dense}, 1};
    int width = pick(0, 1) ? hidden_ : pick(1, 90), halves = pick(1, 2);
    std::optional<Expert> latent;
    if (width != hidden_) latent = {projection(width, hidden_), projection(hidden_, width)};
    std::vector<Expert> list;
    while (int(list.size()) < count)
      list.push_back({projection(halves * inner, width), projection(width, inner)});
    Routing routing{pick(1, count),      bool(pick(0, 1)), true,
                    floats(count, 0.1f), floats(count, 1), 0};
    auto experts = std::make_shared<Experts>(list, Activation::silu, routing);
    Projection router = projection(count + pick(0, 1), hidden_);
    return {mixing, own, {Mixture{norm(), {}, router, experts, norm(), dense, {}, 1, latent}}, 1};
  }

  Decoder decoder() {
    return {processor_, {}, {layer(), layer()}, {norm(), projection(pick(1, 90), hidden_), 1, 0}};
  }

  Outputs forward(const std::vector<Step>& steps, const Text& tokens) {
    Floats rows;
    for (int token : tokens) {
      rows.insert(rows.end(), embeddings_.data() + token * hidden_,
                  embeddings_.data() + (token + 1) * hidden_);
    }
    return model_.forward(steps, {rows.data(), nullptr, tokens.size(), {}});
  }

  // A random tree for each sequence, in one batch. The path to its last node is kept.
  void pass(std::vector<Sequence>& sequences) {
    std::vector<Step> steps;
    Text tokens;
    size_t allowed = model_.cache_bytes();
    for (auto& [cache, text] : sequences) {
      Step step{cache.get(), {}, 1};
      for (int node = 0, count = pick(1, 50), reach = pick(0, 2); node < count; ++node) {
        step.parents.push_back(std::max(-1, node - 1 - pick(0, reach)));
        tokens.push_back(pick(0, kTokens - 1));
      }
      allowed += cache->growth(cache->length() + int(step.parents.size()));
      steps.push_back(step);
    }
    Outputs outputs = forward(steps, tokens);
    expect(model_.cache_bytes() <= allowed, "growing no more than was said");

    const int* own = tokens.data();
    for (size_t i = 0; i < steps.size(); ++i) {
      const std::vector<int>& parents = steps[i].parents;
      std::vector<int> path;
      for (int node = int(parents.size()) - 1; node >= 0; node = parents[node]) {
        path.insert(path.begin(), node);
      }
      sequences[i].cache->keep(path);
      for (int node : path) sequences[i].text.push_back(own[node]);
      own += parents.size();
      if (pick(0, 3) == 0) compare(sequences[i].text, &outputs.logits[i * model_.vocabulary()]);
    }
  }

  // Layers with different windows can each send the other further back.
  void check_reusable(const Cache& cache) {
    for (int wanted = 0; wanted <= cache.length(); ++wanted) {
      int length = cache.reusable(wanted);
      expect(cache.reusable(length) == length, "a length that every layer can go back to");
    }
  }

  void compare(const Text& text, const float* logits) {
    auto cache = model_.new_cache();
    Step chain{cache.get(), {}, 1};
    for (size_t node = 0; node < text.size(); ++node) chain.parents.push_back(int(node) - 1);
    int size = model_.vocabulary();
    expect(std::equal(logits, logits + size, forward({chain}, text).logits.get()), "the same bits");
    Logits row{processor_->kernels, logits, size};
    Filter filter{0.5f * pick(0, 2), pick(0, size), 0.9f, 0.01f};
    expect(!row.rank(filter, seed_, pick(1, 8)).first.empty(), "sampling");
  }

  const unsigned seed_;
  std::mt19937 random_;
  const std::shared_ptr<Processor> processor_;
  const int hidden_;
  const Floats embeddings_;
  Decoder model_;
};

// Many short jobs, some after the workers have gone to sleep. Each index must run exactly once.
void exercise_pool(int threads) {
  Pool pool(threads);
  std::vector<int> runs;
  for (int job = 0; job < 2000; ++job) {
    runs.assign(job % 23, 0);
    pool.run(int(runs.size()), [&](int index, int) { ++runs[index]; });
    failures += std::count(runs.begin(), runs.end(), 1) != int(runs.size());
    if (job % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
}

}  // namespace

int main(int count, char** arguments) {
  unsigned seeds = count > 1 ? std::stoi(arguments[1]) : 10;
  for (int threads : {2, 5}) exercise_pool(threads);
  for (const std::string& set : instruction_sets()) {
    // Two callers share a processor, as a target and a draft of two threads can.
    auto processor = std::make_shared<Processor>(set, 3);
    auto trials = [&](unsigned first) {
      for (unsigned seed = first; seed < seeds; seed += 2) Trial(processor, seed).run();
    };
    std::thread other(trials, 1);
    trials(0);
    other.join();
    std::printf("fuzzed %s\n", set.c_str());
  }
  return failures != 0;
}
