// Packed weight matrices, and linear layers over them.
#pragma once

#include <memory>
#include <vector>

#include "processor.h"

namespace foretell {

// Immutable, so any number of models can share one.
class Matrix {
 public:
  // `rows` point to each output's `inputs` weights, stored as `source`.
  Matrix(Processor&, const std::vector<const uint8_t*>& rows, int inputs, Format source, Format);

  size_t bytes() const { return packed_.size(); }
  const std::vector<const uint8_t*>& panels() const { return panels_; }

  const int outputs, inputs;
  const Format format;

 private:
  void compact(Processor&);

  Buffer packed_;
  std::vector<const uint8_t*> panels_;
};

// A LoRA term: up * down * x, added to the outputs from `offset` on.
struct LowRank {
  std::shared_ptr<Matrix> down, up;
  int offset;
};

struct Linear {
  Linear(std::shared_ptr<Matrix>, std::vector<float> bias, std::vector<LowRank>);

  bool maps(int inputs, int64_t outputs) const {
    return matrix->inputs == inputs && matrix->outputs == outputs;
  }

  std::shared_ptr<Matrix> matrix;
  std::vector<float> bias;  // empty for none
  std::vector<LowRank> adapters;
};

// A view of floats as [row][stride].
struct Rows {
  float* data;
  size_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

// Applies linear layers, in scratch memory of its own.
class Multiplier {
 public:
  explicit Multiplier(Processor& processor) : processor_(processor) {}

  // `fill(row)` first computes in[row], on the thread that goes on to encode it.
  template <class Fill>
  void apply(const Linear& linear, int count, Rows in, Rows out, bool add, const Fill& fill) {
    if (!count) return;
    encode(*linear.matrix, count, in, fill);
    multiply(*linear.matrix, linear.bias.empty() ? nullptr : linear.bias.data(), count, out, add);
    for (const LowRank& adapter : linear.adapters) add_low_rank(adapter, count, in, out);
  }

 private:
  template <class Fill>
  void encode(const Matrix& matrix, int count, Rows in, const Fill& fill) {
    size_t blocks = (matrix.inputs + kBlock - 1) / kBlock;
    uint8_t* encoded = encoded_.room_for<uint8_t>(blocks * count * kEncodedBlockBytes);
    processor_.pool.run(count, [&](int row, int) {
      fill(row);
      processor_.kernels.encode(matrix.format, in[row], matrix.inputs, row, count, encoded);
    });
  }

  void multiply(const Matrix&, const float* bias, int count, Rows out, bool add);
  void add_low_rank(const LowRank&, int count, Rows in, Rows out);

  Processor& processor_;
  Buffer encoded_, low_;
};

}  // namespace foretell
