// Checks every runnable instruction set without Python, so that an emulator can run it: products
// against a slow reference, whole passes against the portable set, and trees against plain
// decoding.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "transformer.h"
#include "vocabulary.h"

using namespace foretell;
using Floats = std::vector<float>;

namespace {

constexpr int kHidden = 72, kInner = 300, kHeads = 4, kDim = 20, kVocabulary = 101;
constexpr std::pair<Format, double> kTolerances[] = {
    {Format::f32, 1e-5},  {Format::f16, 1e-3},  {Format::bf16, 6e-3},
    {Format::int8, 2e-2}, {Format::int4, 0.15}, {Format::compact, 6e-3},
};

int failures = 0;

void expect(bool passed, const std::string& set, Format format, const char* what) {
  if (!passed) std::printf("%s, format %d: %s failed\n", set.c_str(), int(format), what);
  failures += !passed;
}

Floats random_floats(size_t count, unsigned seed, float size = 1) {
  std::mt19937 random(seed);
  Floats values(count);
  for (float& value : values) value = size * (random() / 0x1p31f - 1);
  return values;
}

double distance(const Floats& values, const Floats& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    error += std::pow(values[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

Floats weights_of(int outputs, int inputs) {
  return random_floats(outputs * inputs, outputs, 0.15f);
}

Linear linear(Processor& processor, Format format, int outputs, int inputs) {
  Floats weights = weights_of(outputs, inputs);
  std::vector<const uint8_t*> rows;
  for (int row = 0; row < outputs; ++row) {
    rows.push_back(reinterpret_cast<const uint8_t*>(&weights[row * inputs]));
  }
  return {std::make_shared<Matrix>(processor, rows, inputs, Format::f32, format), {}, {}};
}

double product_error(Processor& processor, Format format, int rows) {
  Floats in = random_floats(rows * kInner, rows), weights = weights_of(kHidden, kInner);
  Floats out(rows * kHidden), expected;
  Multiplier(processor).apply(linear(processor, format, kHidden, kInner), rows, {in.data(), kInner},
                              {out.data(), kHidden}, false, [](int) {});
  for (int i = 0; i < rows * kHidden; ++i) {
    const float* row = &in[i / kHidden * kInner];
    expected.push_back(std::inner_product(row, row + kInner, &weights[i % kHidden * kInner], 0.0));
  }
  return distance(out, expected);
}

Transformer transformer(const std::string& set, int threads, Format format) {
  auto processor = std::make_shared<Processor>(set, threads);
  auto made = [&](int outputs, int inputs) { return linear(*processor, format, outputs, inputs); };
  Floats norm(kHidden, 1), head_norm(kDim, 1);
  std::vector<Layer> layers;
  for (int window : {0, 9}) {
    layers.push_back({norm, made(2 * kHeads * kDim, kHidden), head_norm, head_norm, window,
                      made(kHidden, kHeads * kDim), norm, made(2 * kInner, kHidden),
                      made(kHidden, kInner)});
  }
  Shape shape{kHeads, kHeads / 2,           kDim, 1e-5f, random_floats(kDim / 2, 1),
              1,      format == Format::f32};
  return {processor, shape, layers, norm, made(kVocabulary, kHidden)};
}

Floats run(Transformer& model, Cache& cache, const std::vector<int>& parents, const float* rows) {
  auto logits = model.forward({{&cache, parents, int(parents.size())}}, rows, parents.size());
  return {logits.get(), logits.get() + parents.size() * kVocabulary};
}

void check_trees(const std::string& set, Format format, double tolerance) {
  Transformer model = transformer(set, 2, format), plain = transformer(set, 1, format);
  Transformer portable = transformer("portable", 1, format);
  auto cache = model.new_cache(), plain_cache = plain.new_cache(), other = portable.new_cache();
  std::mt19937 random(0);
  for (int round = 0; round < 6; ++round) {
    std::vector<int> parents, path;
    for (int node = 0; node < 30; ++node)
      parents.push_back(std::max(-1, node - 1 - int(random() % 3)));
    for (int node = 29; node >= 0; node = parents[node]) path.insert(path.begin(), node);
    Floats rows = random_floats(30 * kHidden, round),
           logits = run(model, *cache, parents, rows.data());
    expect(distance(logits, run(portable, *other, parents, rows.data())) <
               3 * std::min(tolerance, 2e-2),
           set, format, "agreeing with the portable set");
    for (int node : path) {
      Floats alone = run(plain, *plain_cache, {-1}, &rows[node * kHidden]);
      expect(std::equal(alone.begin(), alone.end(), &logits[node * kVocabulary]), set, format,
             "a tree equalling plain decoding");
      plain_cache->keep({0});
    }
    cache->keep(path);
    other->keep(path);
  }
}

bool samples_like_portable(const Processor& processor) {
  Processor portable("portable", 1);
  Floats values = random_floats(5003, 0, 8);
  Logits own{processor.kernels, values.data(), 5003}, other{portable.kernels, values.data(), 5003};
  bool same = std::abs(own.log_sum_exp() - other.log_sum_exp()) < 1e-5;
  for (Filter filter : {Filter{0, 0, 1, 0}, Filter{1, 0, 1, 0}, Filter{0.7f, 40, 0.9f, 0.01f}}) {
    same &= own.rank(filter, 12345, 6) == other.rank(filter, 12345, 6);
  }
  return same;
}

}  // namespace

int main() {
  for (const std::string& set : instruction_sets()) {
    Processor processor(set, 2);
    for (auto [format, tolerance] : kTolerances) {
      for (int rows = 1; rows <= 26; ++rows) {
        expect(product_error(processor, format, rows) < tolerance, set, format, "the product");
      }
      check_trees(set, format, tolerance);
    }
    expect(samples_like_portable(processor), set, Format::f32, "sampling");
    std::printf("checked %s\n", set.c_str());
  }
  return failures != 0;
}
