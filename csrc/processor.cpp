#include "processor.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "checks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace foretell {

extern const Kernels avx512_kernels, vnni_kernels, skylake_kernels, avxvnni_kernels, avx2_kernels,
    i8mm_kernels, neon_kernels, portable_kernels;

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> sets;
#if defined(FORETELL_EMULATED)
  sets = {&avx512_kernels, &vnni_kernels, &avxvnni_kernels};
#elif defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifndef FORETELL_FEW_SETS
  bool skylake = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                 __builtin_cpu_supports("avx512vl");
  bool vnni = skylake && __builtin_cpu_supports("avx512vnni");
  if (vnni && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") &&
      __builtin_cpu_supports("gfni")) {
    sets.push_back(&avx512_kernels);
  }
  if (vnni) sets.push_back(&vnni_kernels);
  if (skylake) sets.push_back(&skylake_kernels);
  if (avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI)) {
    sets.push_back(&avxvnni_kernels);
  }
#endif
  if (avx2) sets.push_back(&avx2_kernels);
#elif defined(__aarch64__) && defined(__linux__)
#ifndef FORETELL_FEW_SETS
  if ((getauxval(AT_HWCAP2) & HWCAP2_I8MM) && (getauxval(AT_HWCAP2) & HWCAP2_BF16)) {
    sets.push_back(&i8mm_kernels);
  }
#endif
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
