#include "platform.h"

#include <new>
#include <utility>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace foretell::platform {
namespace {

constexpr size_t kGuard = 64;  // bytes past the end, in which AddressSanitizer sees overruns

std::pair<uint8_t*, size_t> whole_pages(uint8_t* data, size_t size, size_t page) {
  size_t before = -reinterpret_cast<uintptr_t>(data) % page;
  return {data + before, size > before ? (size - before) / page * page : 0};
}

}  // namespace

#ifdef _WIN32

// Large pages are only for users whom an administrator has allowed to lock pages in memory.
static bool enable_large_pages() {
  HANDLE token;
  if (!OpenProcessToken(GetCurrentProcess(), TOKEN_ADJUST_PRIVILEGES, &token)) return false;
  TOKEN_PRIVILEGES wanted = {1, {{{}, SE_PRIVILEGE_ENABLED}}};
  bool enabled = LookupPrivilegeValue(nullptr, SE_LOCK_MEMORY_NAME, &wanted.Privileges[0].Luid) &&
                 AdjustTokenPrivileges(token, FALSE, &wanted, 0, nullptr, nullptr) &&
                 GetLastError() == ERROR_SUCCESS;
  CloseHandle(token);
  return enabled && GetLargePageMinimum() == kHugePage;
}

static Mapping commit(size_t span, DWORD kind) {
  void* pages = VirtualAlloc(nullptr, span, MEM_RESERVE | MEM_COMMIT | kind, PAGE_READWRITE);
  return {static_cast<uint8_t*>(pages), span, static_cast<uint8_t*>(pages)};
}

Mapping map(size_t size) {
  static const bool has_large_pages = enable_large_pages();
  Mapping mapping;
  if (has_large_pages && size >= kHugePage) {
    mapping = commit((size / kHugePage + 1) * kHugePage, MEM_LARGE_PAGES);
  }
  if (!mapping.start) mapping = commit(size + kGuard, 0);
  if (!mapping.start) throw std::bad_alloc();
  return mapping;
}

void unmap(const Mapping& mapping) { VirtualFree(mapping.start, 0, MEM_RELEASE); }

void discard(uint8_t* data, size_t size) {
  if (auto [start, span] = whole_pages(data, size, 4096); span) {
    VirtualAlloc(start, span, MEM_RESET, PAGE_READWRITE);
    VirtualUnlock(start, span);  // pages that are not locked leave the working set
  }
}

#else

Mapping map(size_t size) {
  size_t span = size + (size >= kHugePage ? kHugePage : kGuard);
  void* pages = mmap(nullptr, span, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  Mapping mapping = {static_cast<uint8_t*>(pages), span, static_cast<uint8_t*>(pages)};
#ifdef MADV_HUGEPAGE
  if (size >= kHugePage) {
    mapping.data += -reinterpret_cast<uintptr_t>(pages) % kHugePage;
    madvise(mapping.data, size, MADV_HUGEPAGE);
  }
#endif
  return mapping;
}

void unmap(const Mapping& mapping) { munmap(mapping.start, mapping.span); }

void discard(uint8_t* data, size_t size) {
  if (auto [start, span] = whole_pages(data, size, getpagesize()); span) {
    madvise(start, span, MADV_DONTNEED);
  }
}

#endif

Features features() {
  Features has = {};
#if defined(__x86_64__)
  struct Leaf {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    Leaf(unsigned leaf, unsigned sub) { __get_cpuid_count(leaf, sub, &eax, &ebx, &ecx, &edx); }
  } basic(1, 0), extended(7, 0), newer(7, 1);
  auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
  unsigned kept = 0;  // the registers that the system saves between threads
  if (basic.ecx & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(kept) : "c"(0) : "edx");
  has.avx2 = all(kept, kYmm) && all(basic.ecx, bit_F16C | bit_FMA) && all(extended.ebx, bit_AVX2);
  has.avxvnni = has.avx2 && all(newer.eax, 1 << 4);  // some compilers misname this bit
  has.skylake = has.avx2 && all(kept, kZmm) &&
                all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.vnni = has.skylake && all(extended.ecx, bit_AVX512VNNI);
  has.avx512 =
      has.vnni && all(extended.ecx, bit_AVX512VBMI | bit_GFNI) && all(newer.eax, bit_AVX512BF16);
#elif defined(__aarch64__) && defined(__linux__)
  has.neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  has.i8mm = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) && (getauxval(AT_HWCAP2) & HWCAP2_BF16);
#elif defined(__aarch64__) && defined(__APPLE__)
  has.neon = true;  // every Apple silicon Mac has the dot product
#endif
  return has;
}

}  // namespace foretell::platform
