// Linear layers that share one input, and the matrix products that apply them.
#pragma once

#include <memory>
#include <optional>

#include "matrix.h"
#include "norm.h"

namespace foretell {

// A LoRA term: up * down * x.
struct LowRank {
  std::shared_ptr<Matrix> down, up;
};

struct Linear {
  std::shared_ptr<Matrix> matrix;
  std::vector<float> bias;  // empty for none
  std::optional<LowRank> adapter;
};

// The outputs of its parts lie side by side. Each part has a format of its own.
class Projection {
 public:
  explicit Projection(std::vector<Linear> parts);

  int inputs() const { return parts_[0].matrix->inputs; }
  int outputs() const { return outputs_; }

 private:
  friend class Multiplier;

  std::vector<Linear> parts_;
  std::vector<Format> formats_;  // the distinct ones: the input is encoded once for each
  int outputs_ = 0;
};

// Applies projections, in scratch memory of its own.
class Multiplier {
 public:
  explicit Multiplier(Processor& processor) : processor_(processor) {}

  // `fill(row)` first computes in[row], on the thread that goes on to encode it.
  template <class Fill>
  void apply(const Projection& projection, int count, Rows in, Rows out, bool add,
             const Fill& fill) {
    if (!count) return;
    const std::vector<Format>& formats = projection.formats_;
    int inputs = projection.inputs();
    size_t bytes = size_t(round_up(inputs, kBlock)) / kBlock * count * kEncodedBlockBytes;
    uint8_t* encoded = encoded_.room_for<uint8_t>(formats.size() * bytes);
    processor_.pool.run(count, [&](int row, int) {
      fill(row);
      for (size_t i = 0; i < formats.size(); ++i) {
        processor_.kernels.encode(formats[i], in[row], inputs, row, count, encoded + i * bytes);
      }
    });
    multiply(projection, bytes, count, out, add);
    add_adapters(projection, count, in, out);
  }

 private:
  void multiply(const Projection&, size_t encoded_bytes, int count, Rows out, bool add);
  void add_adapters(const Projection&, int count, Rows in, Rows out);

  Processor& processor_;
  Buffer encoded_, low_;
  std::vector<Product> products_;
};

}  // namespace foretell
