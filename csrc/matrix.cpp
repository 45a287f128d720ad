#include "matrix.h"

#include <numeric>

#include "checks.h"

namespace foretell {

Matrix::Matrix(Processor& processor, const uint8_t* weights, int outputs, int inputs, Format source,
               Format wanted)
    : outputs(outputs), inputs(inputs),
      format(wanted == Format::compact && !processor.kernels.compact ? Format::bf16 : wanted) {
  require(is_size(outputs) && is_size(inputs), "a matrix's size is out of range");
  require(source <= Format::bf16, "weights are packed from floating point");
  size_t row_bytes = inputs * (source == Format::f32 ? 4 : 2);
  size_t panel_bytes = round_up(inputs, kGroup) / kGroup * processor.kernels.group_bytes(format);
  panels_.resize(round_up(outputs, kPanel) / kPanel);
  packed_ = Buffer(panels_.size() * panel_bytes);
  std::atomic<bool> finite{true};
  std::lock_guard lock(processor.mutex);
  processor.pool.run(int(panels_.size()), [&](int panel, int) {
    const uint8_t* rows[kPanel] = {};
    for (int row = panel * kPanel; row < outputs && row < (panel + 1) * kPanel; ++row) {
      rows[row % kPanel] = weights + row * row_bytes;
      if (!processor.kernels.all_finite(source, rows[row % kPanel], inputs)) finite = false;
    }
    uint8_t* out = packed_.data() + panel * panel_bytes;
    processor.kernels.pack(source, rows, inputs, format, out);
    panels_[panel] = out;
  });
  require(finite, "it holds values that are not finite");
  if (format == Format::compact) compact(processor);
}

void Matrix::unpack(const Kernels& kernels, int output, float* out) const {
  require(unpacks(), "a matrix in this format cannot be unpacked");
  require(output >= 0 && output < outputs, "a matrix has no such row");
  kernels.unpack(format, panels_[output / kPanel], inputs, output % kPanel, out);
}

// Panels then differ in size, so they are measured before they are written.
void Matrix::compact(Processor& processor) {
  std::vector<size_t> offsets(panels_.size() + 1);
  processor.pool.run(int(panels_.size()), [&](int panel, int) {
    offsets[panel + 1] = processor.kernels.compact(panels_[panel], inputs, nullptr);
  });
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  Buffer smaller(offsets.back());
  processor.pool.run(int(panels_.size()), [&](int panel, int) {
    processor.kernels.compact(panels_[panel], inputs, smaller.data() + offsets[panel]);
    panels_[panel] = smaller.data() + offsets[panel];
  });
  packed_ = std::move(smaller);
}

}  // namespace foretell
