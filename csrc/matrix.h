// A weight matrix, packed in the order in which the kernels read it.
#pragma once

#include <vector>

#include "processor.h"

namespace foretell {

// Immutable, so any number of models can share one.
class Matrix {
 public:
  // `weights` are [outputs][inputs], stored as `source`. Any that is not finite is refused.
  Matrix(Processor&, const uint8_t* weights, int outputs, int inputs, Format source, Format);

  size_t bytes() const { return packed_.size(); }
  const std::vector<const uint8_t*>& panels() const { return panels_; }

  // Whether unpack() works, so that a tied embedding needs no copy of its own.
  bool unpacks() const { return format <= Format::bf16; }
  // Writes one output's `inputs` weights.
  void unpack(const Kernels&, int output, float* out) const;

  const int outputs, inputs;
  const Format format;

 private:
  void compact(Processor&);

  Buffer packed_;
  std::vector<const uint8_t*> panels_;
};

}  // namespace foretell
