// A weight matrix, packed in the order in which the kernels read it.
#pragma once

#include <vector>

#include "ggml.h"
#include "processor.h"

namespace foretell {

// Immutable, so any number of models can share one.
class Matrix {
 public:
  // `weights` are [outputs][inputs], stored as `source`. Any that is not finite is refused.
  Matrix(Processor&, const uint8_t* weights, int outputs, int inputs, Format source, Format);
  // From the blocks of a GGUF file, row after row. The types IQ1 to IQ3 need their codebook.
  Matrix(Processor&, const uint8_t* blocks, int outputs, int inputs, const GgmlType&, float scale,
         std::shared_ptr<const Codebook>);

  size_t bytes() const { return bytes_; }
  const std::vector<const uint8_t*>& panels() const { return panels_; }

  // Whether unpack() works, so that a tied embedding needs no copy of its own.
  bool unpacks() const { return format != Format::compact; }
  // Writes one output's `inputs` weights.
  void unpack(const Kernels&, int output, float* out) const;

  const int outputs, inputs;
  const Format format;
  const float scale = 1;  // multiplies every weight
  const std::shared_ptr<const Codebook> codebook;

 private:
  template <class Pack>
  void fill(Processor&, const uint8_t* weights, size_t row_bytes, const Pack&);
  void compact(Processor&);

  std::shared_ptr<uint8_t> packed_;
  size_t bytes_ = 0;
  std::vector<const uint8_t*> panels_;
};

}  // namespace foretell
