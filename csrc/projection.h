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
  bool is_one_matrix() const { return parts_.size() == 1; }

 private:
  friend class Multiplier;

  std::vector<Linear> parts_;
  std::vector<Format> formats_;  // the distinct ones: the input is encoded once for each
  int outputs_ = 0;
};

// Rows [first, first + count) times one projection.
struct Job {
  const Projection* projection;
  int first, count;
  const std::vector<int>* panels = nullptr;  // if only these are wanted, of a single matrix
};

// Applies projections, in scratch memory of its own.
class Multiplier {
 public:
  explicit Multiplier(Processor& processor) : processor_(processor) {}

  // `fill(row)` first computes in[row], on the thread that goes on to encode it.
  template <class Fill>
  void apply(const Projection& projection, int count, Rows in, Rows out, bool add,
             const Fill& fill) {
    if (count) apply({{&projection, 0, count}}, in, out, add, fill);
  }

  // Several in one fork-join. Their rows follow one another from 0, and none is empty.
  template <class Fill>
  void apply(const std::vector<Job>& jobs, Rows in, Rows out, bool add, const Fill& fill) {
    if (jobs.empty()) return;
    lay_out(jobs);
    list_products(jobs, out, add);
    auto prepare = [&](int row, int) {
      fill(row);
      encode(jobs, row, in[row]);
    };
    processor_.pool.run_after(int(job_of_row_.size()), prepare, task_ends_.back(),
                              [this](int task, int thread) { multiply(task, thread); });
    for (const Job& job : jobs) add_adapters(job, in, out);
  }

 private:
  void lay_out(const std::vector<Job>&);
  uint8_t* encoded(const std::vector<Job>&, size_t job, size_t format) const;
  void encode(const std::vector<Job>&, int row, const float* values) const;
  void list_products(const std::vector<Job>&, Rows out, bool add);
  void multiply(int task, int thread) const;
  void add_adapters(const Job&, Rows in, Rows out);

  Processor& processor_;
  Buffer encoded_, low_;
  std::vector<size_t> offsets_;  // of each job's inputs in encoded_
  std::vector<int> job_of_row_;
  std::vector<Product> products_;
  std::vector<const std::vector<int>*> panels_;  // of each product, if not all
  std::vector<int> task_ends_;                   // of each product
};

}  // namespace foretell
