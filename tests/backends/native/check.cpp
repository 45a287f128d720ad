// Checks every runnable instruction set without Python, so that an emulator can run it: products
// against a slow reference, whole passes against the portable set, and trees against plain
// decoding.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "attention.h"
#include "decoder.h"
#include "vocabulary.h"

using namespace foretell;
using Floats = std::vector<float>;

namespace {

constexpr int kHidden = 72, kInner = 300, kHeads = 4, kDim = 20, kVocabulary = 101;
constexpr std::pair<Format, double> kTolerances[] = {
    {Format::f32, 1e-5},  {Format::f16, 1e-3},  {Format::bf16, 6e-3},
    {Format::int8, 2e-2}, {Format::int4, 0.15}, {Format::compact, 6e-3},
    {Format::q4k, 0.07},  {Format::q5k, 0.04},  {Format::q6k, 0.02},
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
  auto* bytes = reinterpret_cast<const uint8_t*>(weights.data());
  return {std::make_shared<Matrix>(processor, bytes, outputs, inputs, Format::f32, format), {}, {}};
}

// Of a projection whose second part is in f32, whatever the first is in.
double product_error(Processor& processor, Format format, int rows) {
  Floats in = random_floats(rows * kInner, rows), weights = weights_of(kHidden, kInner);
  Floats out(rows * 2 * kHidden), expected;
  Projection projection({linear(processor, format, kHidden, kInner),
                         linear(processor, Format::f32, kHidden, kInner)});
  Multiplier(processor).apply(projection, rows, {in.data(), kInner}, {out.data(), 2 * kHidden},
                              false, [](int) {});
  for (int i = 0; i < rows * 2 * kHidden; ++i) {
    const float* row = &in[i / (2 * kHidden) * kInner];
    expected.push_back(std::inner_product(row, row + kInner, &weights[i % kHidden * kInner], 0.0));
  }
  return distance(out, expected);
}

// Of random blocks of a GGUF type, against the values that they unpack to.
double block_error(Processor& processor, const GgmlType& type, int rows) {
  constexpr int kInputs = 2 * kBlock;
  std::mt19937 random(rows);
  std::vector<uint8_t> blocks(kHidden * kInputs / type.inputs * type.bytes);
  for (uint8_t& byte : blocks) byte = random() & 0xbb;  // every scale is finite, and none is huge
  std::shared_ptr<Codebook> book;
  if (is_coded(type.format)) {
    book = std::make_shared<Codebook>();
    for (int8_t& level : book->levels) level = random() % (2 * Codebook::kMiddle + 1);
    Coding coding = coding_of(type.format);
    uint32_t mask = coding.indices == 8 ? 0x07070707 : coding.signs ? 0x0f0f0f0f : 0x77777777;
    for (uint32_t& entry : book->entries) entry = random() & mask;
    book->fold();
  }
  auto matrix =
      std::make_shared<Matrix>(processor, blocks.data(), kHidden, kInputs, type, 0.5f, book);
  Floats in = random_floats(rows * kInputs, rows), out(rows * kHidden), weights(kInputs), expected;
  Multiplier(processor).apply(Projection({{matrix, {}, {}}}), rows, {in.data(), kInputs},
                              {out.data(), kHidden}, false, [](int) {});
  for (int i = 0; i < rows * kHidden; ++i) {
    matrix->unpack(processor.kernels, i % kHidden, weights.data());
    expected.push_back(
        std::inner_product(weights.begin(), weights.end(), &in[i / kHidden * kInputs], 0.0));
  }
  return distance(out, expected);
}

// Between them, its layers have every kind of norm, activation and attention.
Decoder decoder(const std::string& set, int threads, Format format) {
  auto processor = std::make_shared<Processor>(set, threads);
  processor->prefetch = {4096 * threads, 2 * threads, threads == 1};
  Format cache = format == Format::f32 || format == Format::int8 ? format : Format::f16;
  auto made = [&](int outputs, int inputs) {
    return Projection({linear(*processor, format, outputs, inputs)});
  };
  Norm rms(Floats(kHidden, 1), {}, 1e-5f), head_norm(Floats(kDim, 1), {}, 1e-5f);
  Norm centered(Floats(kHidden, 1), random_floats(kHidden, 2, 0.1f), 1e-5f);
  auto rope = std::make_shared<Rope>(Rope{random_floats(kDim / 2 - 2, 1), 1});
  auto layer = [&](Scoring scoring, std::optional<int> shared, Activation activation, int gated) {
    auto mixer = std::make_shared<Attention>(AttentionSettings{kHeads,
                                                               kHeads / 2,
                                                               kDim,
                                                               scoring,
                                                               rope,
                                                               head_norm,
                                                               head_norm,
                                                               {},
                                                               0.1f,
                                                               16,
                                                               shared,
                                                               cache});
    Block mixing{rms, made(mixer->inputs(), kHidden), made(kHidden, mixer->outputs()), {}, 1};
    Block feeding{centered, made(kInner << gated, kHidden), made(kHidden, kInner), rms, 0.2f};
    return Layer{mixing, mixer, {FeedForward{feeding, activation, {}}}, 0.9f};
  };
  return {
      processor,
      {},
      {layer({0.2f, 0, 0}, {}, Activation::silu, 1), layer({0.2f, 2, 9}, {}, Activation::gelu, 0),
       layer({0.2f, 0, 9}, 1, Activation::gelu_tanh, 1)},
      {rms, made(kVocabulary, kHidden), 0.5f, 3}};
}

Floats run(Decoder& model, Cache& cache, const std::vector<int>& parents, const float* rows) {
  Step step{&cache, parents, int(parents.size())};
  auto logits = model.forward({step}, {rows, nullptr, parents.size(), {}}).logits;
  return {logits.get(), logits.get() + parents.size() * kVocabulary};
}

void check_trees(const std::string& set, Format format, double tolerance) {
  Decoder model = decoder(set, 2, format), plain = decoder(set, 1, format);
  Decoder portable = decoder("portable", 1, format);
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
    for (const GgmlType& type : ggml_types()) {
      // For their sums to fit 16 bits, these round uniform inputs to fewer levels than the rest.
      double tolerance = type.format == Format::q5k || is_coded(type.format) ? 2e-2 : 1e-2;
      for (int rows : {1, 5, 13}) {
        expect(block_error(processor, type, rows) < tolerance, set, type.format, "a file's blocks");
      }
    }
    expect(samples_like_portable(processor), set, Format::f32, "sampling");
    std::printf("checked %s\n", set.c_str());
  }
  return failures != 0;
}
