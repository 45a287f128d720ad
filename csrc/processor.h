// An instruction set's kernels, with threads to run them. A target and its drafts share one.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"
#include "memory.h"
#include "pool.h"

namespace foretell {

// The sets that this machine can run, best first.
std::vector<std::string> instruction_sets();

class Processor {
 public:
  Processor(const std::string& instruction_set, int threads);

  // Bytes a second at which all the threads together read `bytes` of memory: the best of `repeats`.
  double bandwidth(size_t bytes, int repeats);

  // Products of bf16 weights a second, on all the threads together, with no memory to wait for.
  double peak();

  // Gives every thread at least this much scratch.
  void reserve(size_t floats) {
    for (Buffer& buffer : scratch_) buffer.room_for<float>(floats);
  }

  float* scratch(int thread) const { return reinterpret_cast<float*>(scratch_[thread].data()); }

  const Kernels& kernels;
  Pool pool;
  Prefetch prefetch = {6144, 2, true};
  Buffer shared;  // scratch for all the threads
  Arena weights;
  std::mutex mutex;  // held by whoever uses the pool, the scratch, the arena or a cache

 private:
  std::vector<Buffer> scratch_;
};

}  // namespace foretell
