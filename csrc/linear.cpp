#include "linear.h"

#include <algorithm>
#include <numeric>

#include "checks.h"

namespace foretell {

Matrix::Matrix(Processor& processor, const std::vector<const uint8_t*>& rows, int inputs,
               Format source, Format wanted)
    : outputs(int(rows.size())), inputs(inputs),
      format(wanted == Format::compact && !processor.kernels.compact ? Format::bf16 : wanted) {
  require(is_size(rows.size()) && is_size(inputs), "a matrix's size is out of range");
  require(source <= Format::bf16, "weights are packed from floating point");
  size_t panel_bytes = round_up(inputs, kGroup) / kGroup * processor.kernels.group_bytes(format);
  panels_.resize(round_up(outputs, kPanel) / kPanel);
  packed_ = Buffer(panels_.size() * panel_bytes);
  std::lock_guard lock(processor.mutex);
  processor.pool.run(int(panels_.size()), [&](int panel, int) {
    const uint8_t* own[kPanel] = {};
    std::copy_n(&rows[panel * kPanel], std::min(kPanel, outputs - panel * kPanel), own);
    uint8_t* out = packed_.data() + panel * panel_bytes;
    processor.kernels.pack(source, own, inputs, format, out);
    panels_[panel] = out;
  });
  if (format == Format::compact) compact(processor);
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

Linear::Linear(std::shared_ptr<Matrix> weights, std::vector<float> biases,
               std::vector<LowRank> terms)
    : matrix(std::move(weights)), bias(std::move(biases)), adapters(std::move(terms)) {
  require(bool(matrix), "a linear layer needs a matrix");
  require(bias.empty() || int(bias.size()) == matrix->outputs, "a bias has the wrong size");
  for (const auto& [down, up, offset] : adapters) {
    require(down && up && down->inputs == matrix->inputs && down->outputs == up->inputs &&
                offset >= 0 && offset <= matrix->outputs - up->outputs,
            "an adapter does not fit its layer");
  }
}

void Multiplier::multiply(const Matrix& matrix, const float* bias, int count, Rows out, bool add) {
  require(matrix.format != Format::compact || processor_.kernels.compact,
          "a matrix was packed for another instruction set");
  Product product{matrix.format,
                  matrix.panels().data(),
                  encoded_.data(),
                  count,
                  matrix.inputs,
                  matrix.outputs,
                  bias,
                  out.data,
                  out.stride,
                  add};
  processor_.reserve(size_t(count) * kPanel);
  processor_.pool.run(int(matrix.panels().size()), [&](int panel, int thread) {
    processor_.kernels.multiply(product, panel, processor_.scratch(thread));
  });
}

void Multiplier::add_low_rank(const LowRank& adapter, int count, Rows in, Rows out) {
  size_t rank = adapter.down->outputs;
  Rows low{low_.room_for<float>(count * rank), rank};
  encode(*adapter.down, count, in, [](int) {});
  multiply(*adapter.down, nullptr, count, low, false);
  encode(*adapter.up, count, low, [](int) {});
  multiply(*adapter.up, nullptr, count, {out.data + adapter.offset, out.stride}, true);
}

}  // namespace foretell
