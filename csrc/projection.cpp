#include "projection.h"

#include <algorithm>

namespace foretell {

Projection::Projection(std::vector<Linear> parts) : parts_(std::move(parts)) {
  require(!parts_.empty(), "a projection needs a matrix");
  for (const auto& [matrix, bias, adapter] : parts_) {
    require(matrix && matrix->inputs == inputs(), "a projection's matrices must share their input");
    require(bias.empty() || int(bias.size()) == matrix->outputs, "a bias has the wrong size");
    if (adapter) {
      const auto& [down, up] = *adapter;
      require(down && up && down->inputs == matrix->inputs && down->outputs == up->inputs &&
                  up->outputs == matrix->outputs,
              "an adapter does not fit its layer");
    }
    if (!std::count(formats_.begin(), formats_.end(), matrix->format)) {
      formats_.push_back(matrix->format);
    }
    outputs_ += matrix->outputs;
    require(is_size(outputs_), "a projection's size is out of range");
  }
}

// The tasks of all the parts are one job for the threads.
void Multiplier::multiply(const Projection& projection, size_t encoded_bytes, int count, Rows out,
                          bool add) {
  const std::vector<Format>& formats = projection.formats_;
  const Kernels& kernels = processor_.kernels;
  products_.clear();
  int tasks = 0;
  for (const auto& [matrix, bias, adapter] : projection.parts_) {
    require(matrix->format != Format::compact || kernels.compact,
            "a matrix was packed for another instruction set");
    size_t encoding = std::find(formats.begin(), formats.end(), matrix->format) - formats.begin();
    products_.push_back({matrix->format, matrix->panels().data(),
                         encoded_.data() + encoding * encoded_bytes, count, matrix->inputs,
                         matrix->outputs, bias.empty() ? nullptr : bias.data(), out.data,
                         out.stride, add});
    tasks += kernels.tasks(products_.back());
    out.data += matrix->outputs;
  }
  processor_.reserve(size_t(2) * count * kPanel);
  processor_.pool.run(tasks, [&](int task, int thread) {
    const Product* product = products_.data();
    for (; task >= kernels.tasks(*product); ++product) task -= kernels.tasks(*product);
    kernels.multiply(*product, task, processor_.scratch(thread));
  });
}

void Multiplier::add_adapters(const Projection& projection, int count, Rows in, Rows out) {
  for (const auto& [matrix, bias, adapter] : projection.parts_) {
    if (adapter) {
      size_t rank = adapter->down->outputs;
      Rows low{low_.room_for<float>(count * rank), rank};
      apply(Projection({{adapter->down, {}, {}}}), count, in, low, false, [](int) {});
      apply(Projection({{adapter->up, {}, {}}}), count, low, out, true, [](int) {});
    }
    out.data += matrix->outputs;
  }
}

}  // namespace foretell
