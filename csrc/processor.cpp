#include "processor.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "checks.h"
#include "platform.h"

namespace foretell {

extern const Kernels avx512_kernels, vnni_kernels, skylake_kernels, avxvnni_kernels, avx2_kernels,
    i8mm_kernels, neon_kernels, portable_kernels;

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> sets;
  [[maybe_unused]] platform::Features has = platform::features();
#if defined(FORETELL_EMULATED)
  sets = {&avx512_kernels, &vnni_kernels, &avxvnni_kernels};
#elif defined(__x86_64__)
#ifndef FORETELL_FEW_SETS
  if (has.avx512) sets.push_back(&avx512_kernels);
  if (has.vnni) sets.push_back(&vnni_kernels);
  if (has.skylake) sets.push_back(&skylake_kernels);
  if (has.avxvnni) sets.push_back(&avxvnni_kernels);
#endif
  if (has.avx2) sets.push_back(&avx2_kernels);
#elif defined(__aarch64__)
#if !defined(FORETELL_FEW_SETS) && !defined(__APPLE__)
  if (has.i8mm) sets.push_back(&i8mm_kernels);
#endif
  if (has.neon) sets.push_back(&neon_kernels);
#endif
  sets.push_back(&portable_kernels);
  return sets;
}

const Kernels& named(const std::string& name) {
  for (const Kernels* set : runnable()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* set : runnable()) names.push_back(set->name);
  return names;
}

Processor::Processor(const std::string& instruction_set, int threads)
    : kernels(named(instruction_set)), pool(threads), scratch_(threads) {}

double Processor::peak() {
  constexpr int kSteps = 1 << 20, kTasksPerThread = 8;
  std::lock_guard lock(mutex);
  auto start = std::chrono::steady_clock::now();
  pool.run(kTasksPerThread * pool.size(), [&](int, int) { kernels.spin(kSteps); });
  std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return kernels.spin(1) * kSteps * kTasksPerThread * pool.size() / seconds.count();
}

double Processor::bandwidth(size_t bytes, int repeats) {
  constexpr size_t kPiece = 4 << 20;
  require(is_size(bytes / kPiece), "the size to read is out of range");
  int pieces = int(bytes / kPiece);
  std::lock_guard lock(mutex);
  Buffer buffer(pieces * kPiece);
  pool.run(pieces, [&](int piece, int) { std::memset(buffer.data() + piece * kPiece, 1, kPiece); });
  double best = 0;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    int streams = 1 << repeat % 3;  // processors differ in which is fastest
    Prefetch ahead = repeat % 6 < 3 ? prefetch : Prefetch{8192, 1, true};
    auto start = std::chrono::steady_clock::now();
    pool.run(pieces, [&](int piece, int) {
      kernels.read(buffer.data() + piece * kPiece, kPiece, streams, ahead);
    });
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, buffer.size() / seconds.count());
  }
  return best;
}

}  // namespace foretell
