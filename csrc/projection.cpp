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

namespace {

// Of its rows in any one format.
size_t encoded_bytes(const Job& job) {
  return size_t(round_up(job.projection->inputs(), kBlock)) / kBlock * job.count *
         kEncodedBlockBytes;
}

}  // namespace

void Multiplier::lay_out(const std::vector<Job>& jobs) {
  offsets_.assign(1, 0);
  job_of_row_.clear();
  for (const Job& job : jobs) {
    job_of_row_.insert(job_of_row_.end(), job.count, int(offsets_.size()) - 1);
    offsets_.push_back(offsets_.back() + job.projection->formats_.size() * encoded_bytes(job));
  }
  encoded_.room_for<uint8_t>(offsets_.back());
}

uint8_t* Multiplier::encoded(const std::vector<Job>& jobs, size_t job, size_t format) const {
  return encoded_.data() + offsets_[job] + format * encoded_bytes(jobs[job]);
}

void Multiplier::encode(const std::vector<Job>& jobs, int row, const float* values) const {
  auto [projection, first, count, panels] = jobs[job_of_row_[row]];
  for (size_t i = 0; i < projection->formats_.size(); ++i) {
    processor_.kernels.encode(projection->formats_[i], values, projection->inputs(), row - first,
                              count, encoded(jobs, job_of_row_[row], i));
  }
}

// The panels of all the parts are one job for the threads.
void Multiplier::list_products(const std::vector<Job>& jobs, Rows out, bool add) {
  const Kernels& kernels = processor_.kernels;
  products_.clear();
  panels_.clear();
  task_ends_.assign(1, 0);
  for (size_t job = 0; job < jobs.size(); ++job) {
    auto [projection, first, count, panels] = jobs[job];
    const std::vector<Format>& formats = projection->formats_;
    float* to = out[first];
    for (const auto& [matrix, bias, adapter] : projection->parts_) {
      require(matrix->format != Format::compact || kernels.compact,
              "a matrix was packed for another instruction set");
      size_t format = std::find(formats.begin(), formats.end(), matrix->format) - formats.begin();
      products_.push_back({matrix->format, matrix->panels().data(), encoded(jobs, job, format),
                           count, matrix->inputs, matrix->outputs,
                           bias.empty() ? nullptr : bias.data(), to, out.stride, add,
                           processor_.prefetch, matrix->scale, matrix->codebook.get()});
      panels_.push_back(panels);
      int wanted = int(panels ? panels->size() : matrix->panels().size());
      bool paired = !panels && matrix->format == Format::bf16 && count <= kernels.paired_rows;
      task_ends_.push_back(task_ends_.back() + (paired ? (wanted + 1) / 2 : wanted));
      to += matrix->outputs;
    }
    processor_.reserve(size_t(count) * 2 * kPanel);
  }
}

void Multiplier::multiply(int task, int thread) const {
  size_t at = std::upper_bound(task_ends_.begin(), task_ends_.end(), task) - task_ends_.begin() - 1;
  const Product& product = products_[at];
  int index = task - task_ends_[at], second = index + task_ends_[at + 1] - task_ends_[at];
  float* scratch = processor_.scratch(thread);
  if (panels_[at]) return processor_.kernels.multiply(product, (*panels_[at])[index], scratch);
  // With half as many tasks as panels, each takes a panel from each half.
  if (second * kPanel >= product.outputs) processor_.kernels.multiply(product, index, scratch);
  else processor_.kernels.multiply_pair(product, index, second, scratch);
}

void Multiplier::add_adapters(const Job& job, Rows in, Rows out) {
  in.data = in[job.first], out.data = out[job.first];
  for (const auto& [matrix, bias, adapter] : job.projection->parts_) {
    if (adapter) {
      size_t rank = adapter->down->outputs;
      Rows low{low_.room_for<float>(job.count * rank), rank};
      apply(Projection({{adapter->down, {}, {}}}), job.count, in, low, false, [](int) {});
      apply(Projection({{adapter->up, {}, {}}}), job.count, low, out, true, [](int) {});
    }
    out.data += matrix->outputs;
  }
}

}  // namespace foretell
