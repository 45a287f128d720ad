// The functions compiled once for each instruction set, and the plain data that they take.
//
// Every kernel sums each output in one order, fixed by the model's shape and the token's position.
// Row counts, tiles, threads and cache slots never change a bit of the result.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace foretell {

// `compact` is bf16 in about 12 bits. layouts.h describes the integer formats, and codings.h those
// from `iq1` on.
// clang-format off
enum class Format {
  f32, f16, bf16, compact,
  int8, int4, int5, q5m, q4k, q5k, q6k, q2k, q3k, iq4, iq4k, mxfp4, nvfp4,
  iq1, iq2xxs, iq2, iq3xxs, iq3,
};
// clang-format on

enum class Activation { silu, gelu, gelu_tanh, relu2, clamped_swiglu, sigmoid };

// A matrix is stored as panels, each a run of groups, contiguous in reading order.
constexpr int kPanel = 32;   // outputs in a panel
constexpr int kGroup = 32;   // inputs in a group, which shares a quantization scale
constexpr int kBlock = 256;  // inputs multiplied at a time: 16 KiB of bf16 weights, to stay in L1
constexpr int kPage = 64;    // slots in a page of the key-value cache
// Positions that one task of attention covers. A sum's order depends on it, so it is fixed.
constexpr int kSpan = 1024;
constexpr int kWidestVector = 16;  // floats; a head's values are padded to a multiple of it
constexpr size_t kEncodedBlockBytes = kBlock * sizeof(float);  // the most that any format needs

// How a product asks for weights before it reads them. It changes speed, and never a result.
struct Prefetch {
  int distance;  // in bytes
  int streams;   // 1, 2 or 4
  bool into_l1;  // or else into L2
};

// The runs of four or eight weights from which a format of codings.h chooses.
struct Codebook {
  static constexpr int kMiddle = 43;  // the level of zero, and the farthest that any lies from it
  static constexpr int kMostFolded = 1024;

  int8_t levels[16];       // by code. A sign adds 8 to a code
  uint32_t entries[4096];  // byte k has the code of weight k, and above it that of weight k + 4
  alignas(64) uint16_t folded[kMostFolded];  // where those bytes fit in nibbles: 0, 2, 1 and 3

  void fold() {
    for (int i = 0; i < kMostFolded; ++i) folded[i] = uint16_t(entries[i] | entries[i] >> 12);
  }
};

// Rows of inputs times a matrix.
struct Product {
  Format format;
  const uint8_t* const* panels;
  const uint8_t* encoded;  // [block][row], from Kernels::encode
  int rows, inputs, outputs;
  const float* bias;  // [outputs], or null
  float* out;         // [rows][stride]
  size_t stride;
  bool add;  // to what `out` holds
  Prefetch prefetch;
  float scale;  // of every weight
  const Codebook* codebook;
};

// The cache slots that a token attends to. Its first `trunk` positions lie in the slots of the same
// numbers; the rest, up to and including its own, lie in `branch`.
struct Lineage {
  int position, trunk;
  const int* branch;
  int ahead = 0;  // in a block that sees itself whole, the token stands so far before `position`
};

struct Query {
  const float* vector;  // [dim]
  Lineage lineage;
};

// How a query's dot product with a key becomes a score.
struct Scoring {
  float scale;
  float cap;   // a score is cap * tanh(score / cap); 0 for none
  int window;  // how many positions a query sees, or 0 for all
};

// One key-value head of one layer. In each page it holds keys as [width][kPage], then values as
// [kPage][width]. In int8 a float scale for each key follows, and then one for each value.
struct Head {
  uint8_t* const* pages;
  size_t offset;  // bytes into a page
  int dim, width;
  Format format;  // f32, f16 or int8
};

// Floats of scratch that `attend` needs for each query, in a cache of `slots` slots.
static constexpr size_t attention_scratch(size_t slots, size_t width) {
  return slots + kPage + kWidestVector + width;
}

// One token of the gated delta rule, or of Mamba-2, for one head, whose state is [keys][width].
struct DeltaStep {
  const float *query, *key;  // [keys]
  const float* value;        // [width]
  float decay, strength;
  int keys, width;  // the width is a multiple of kWidestVector
  const float* from;
  float* to;    // may be `from`
  float* out;   // [width]
  bool erases;  // what the state holds for this key, as the delta rule does and Mamba-2 does not
};

struct Kernels {
  const char* name;

  size_t (*panel_bytes)(Format, int inputs);
  // Packs up to kPanel rows of floating-point weights, in a format that `quantizes` if it is an
  // integer one. A null row is zero.
  void (*pack)(Format source, const uint8_t* const* rows, int inputs, Format, uint8_t* panel);
  // The reverse, for one column of a panel in any format but compact.
  void (*unpack)(Format, const Codebook*, const uint8_t* panel, int inputs, int column, float* out);
  bool (*all_finite)(Format source, const uint8_t* weights, int count);
  // Rewrites a bf16 panel as compact and returns its size; with a null `out`, only measures it.
  // Null on an instruction set that has no use for that format.
  size_t (*compact)(const uint8_t* panel, int inputs, uint8_t* out);
  // Writes row `row` of `rows` in the form that weights of this format are multiplied by.
  void (*encode)(Format, const float* values, int inputs, int row, int rows, uint8_t* encoded);
  // Computes one panel's outputs. `scratch` holds rows * kPanel floats.
  void (*multiply)(const Product&, int panel, float* scratch);
  // Two panels of bf16 as two streams, with twice the scratch, for up to `paired_rows` rows.
  void (*multiply_pair)(const Product&, int first, int second, float* scratch);
  int paired_rows;
  bool tunable;  // whether products follow their `prefetch`, or have one way of their own

  // RMSNorm if `bias` is null, and else LayerNorm.
  void (*normalize)(const float* values, const float* weights, const float* bias, int count,
                    float epsilon, float* out);
  // The activation of each value, times its factor unless `factors` is null.
  void (*activate)(Activation, const float* values, const float* factors, int count, float* out);
  // Multiplies by `factor`, and then applies a soft cap unless `cap` is 0.
  void (*scale)(float* values, int count, float factor, float cap);
  // out += values * factor
  void (*add)(const float* values, int count, float factor, float* out);
  void (*rotate)(float* values, const float* cos, const float* sin, int half);
  // out += values * factors
  void (*add_products)(const float* values, const float* factors, int count, float* out);
  void (*delta_step)(const DeltaStep&);

  void (*write_kv)(const Head&, int slot, const float* key, const float* value);
  // Over the positions of one span. For each query, `partials` gets `width` floats of weighted
  // values, the highest score, and the sum of the weights, which is 0 if it sees none of the span.
  void (*attend)(const Head&, const Query*, int count, Scoring, int span, float* scratch,
                 float* partials);

  float (*maximum)(const float* values, int count);
  // The sum of exp((value - top) * scale) over the values that are at least `floor`.
  float (*sum_exp)(const float* values, int count, float top, float scale, float floor);
  // The first index from `start` whose value is above `threshold`, or `count`.
  int (*find_above)(const float* values, int start, int count, float threshold);
  // Upper bounds on logit + temperature * noise, cheap enough to take over a whole vocabulary.
  // A logit below `floor` gets minus infinity.
  void (*bound_noisy)(const float* logits, int count, float floor, float temperature, uint64_t key,
                      float* out);

  // Only reads memory, in so many interleaved streams, and returns a checksum.
  uint32_t (*read)(const uint8_t* bytes, size_t count, int streams, Prefetch);
  // Only multiplies and adds, as bf16 weights are multiplied, and returns how many products.
  double (*spin)(int steps);
};

}  // namespace foretell
