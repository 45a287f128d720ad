#include "processor.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "checks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace foretell {

extern const Kernels avx512_kernels, vnni_kernels, avx2_kernels, neon_kernels, portable_kernels;

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi")) {
      sets.push_back(&avx512_kernels);
    }
    sets.push_back(&vnni_kernels);
  }
  unsigned eax, ebx, ecx, edx;
  bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    sets.push_back(&avx2_kernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon_kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back(&neon_kernels);  // every Apple silicon Mac has the dot product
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
    auto start = std::chrono::steady_clock::now();
    pool.run(pieces, [&](int piece, int) {
      kernels.read(buffer.data() + piece * kPiece, kPiece, streams);
    });
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, buffer.size() / seconds.count());
  }
  return best;
}

}  // namespace foretell
