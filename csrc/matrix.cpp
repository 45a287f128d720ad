#include "matrix.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "checks.h"

namespace foretell {

Matrix::Matrix(Processor& processor, const uint8_t* weights, int outputs, int inputs, Format source,
               Format wanted)
    : outputs(outputs), inputs(inputs),
      format(wanted == Format::compact && !processor.kernels.compact ? Format::bf16 : wanted) {
  require(source <= Format::bf16, "weights are packed from floating point");
  require(quantizes(format), "weights in this format can only come from a file");
  const Kernels& kernels = processor.kernels;
  size_t row_bytes = size_t(inputs) * (source == Format::f32 ? 4 : 2);
  fill(processor, weights, row_bytes, [&](const uint8_t* const* rows, uint8_t* panel) {
    auto is_fine = [&](const uint8_t* row) {
      return !row || kernels.all_finite(source, row, inputs);
    };
    if (!std::all_of(rows, rows + kPanel, is_fine)) return false;
    kernels.pack(source, rows, inputs, format, panel);
    return true;
  });
}

Matrix::Matrix(Processor& processor, const uint8_t* blocks, int outputs, int inputs,
               const GgmlType& type, float scale, std::shared_ptr<const Codebook> codebook)
    : outputs(outputs), inputs(inputs), format(type.format), scale(scale), codebook(codebook) {
  require(std::isfinite(scale), "its scale is not finite");
  require(is_coded(format) == bool(codebook), "only the types IQ1 to IQ3 have a codebook");
  require(inputs % type.inputs == 0, "a row must be whole blocks");
  fill(
      processor, blocks, size_t(inputs / type.inputs) * type.bytes,
      [&](const uint8_t* const* rows, uint8_t* panel) { return type.repack(rows, inputs, panel); });
}

// `pack(rows, panel)` says whether those rows are finite.
template <class Pack>
void Matrix::fill(Processor& processor, const uint8_t* weights, size_t row_bytes,
                  const Pack& pack) {
  require(is_size(outputs) && is_size(inputs), "a matrix's size is out of range");
  size_t panel_bytes = processor.kernels.panel_bytes(format, inputs);
  panels_.resize(round_up(outputs, kPanel) / kPanel);
  bytes_ = panels_.size() * panel_bytes;
  std::atomic<bool> finite{true};
  std::lock_guard lock(processor.mutex);
  Arena passing;  // for panels that will be rewritten
  packed_ = (format == Format::compact ? passing : processor.weights).allocate(bytes_);
  processor.pool.run(int(panels_.size()), [&](int panel, int) {
    const uint8_t* rows[kPanel] = {};
    for (int row = panel * kPanel; row < outputs && row < (panel + 1) * kPanel; ++row) {
      rows[row % kPanel] = weights + row * row_bytes;
    }
    panels_[panel] = packed_.get() + panel * panel_bytes;
    if (!pack(rows, packed_.get() + panel * panel_bytes)) finite = false;
  });
  require(finite, "it holds values that are not finite");
  if (format == Format::compact) compact(processor);
}

void Matrix::unpack(const Kernels& kernels, int output, float* out) const {
  require(unpacks(), "a matrix in this format cannot be unpacked");
  require(output >= 0 && output < outputs, "a matrix has no such row");
  kernels.unpack(format, codebook.get(), panels_[output / kPanel], inputs, output % kPanel, out);
  kernels.scale(out, inputs, scale, 0);
}

// Panels then differ in size, so they are measured before they are written.
void Matrix::compact(Processor& processor) {
  std::vector<size_t> offsets(panels_.size() + 1);
  processor.pool.run(int(panels_.size()), [&](int panel, int) {
    offsets[panel + 1] = processor.kernels.compact(panels_[panel], inputs, nullptr);
  });
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  bytes_ = offsets.back();
  std::shared_ptr<uint8_t> smaller = processor.weights.allocate(bytes_);
  processor.pool.run(int(panels_.size()), [&](int panel, int) {
    processor.kernels.compact(panels_[panel], inputs, smaller.get() + offsets[panel]);
    panels_[panel] = smaller.get() + offsets[panel];
  });
  packed_ = std::move(smaller);
}

}  // namespace foretell
