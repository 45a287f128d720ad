// All that differs between operating systems: pages of memory, and what the processor can run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foretell::platform {

constexpr size_t kHugePage = 2 << 20;

struct Mapping {
  uint8_t* start = nullptr;
  size_t span = 0;
  uint8_t* data = nullptr;  // the bytes that were asked for, with at least one after them
};

// Zeroed, and in huge pages if it is that large and the system has them. Throws std::bad_alloc.
Mapping map(size_t size);
void unmap(const Mapping&);

// Gives back the whole pages among these bytes, whose contents are lost.
void discard(uint8_t* data, size_t size);

// The instruction sets that the processor has, and whose registers the system keeps.
struct Features {
  bool avx2, avxvnni, skylake, vnni, avx512, neon, i8mm;
};
Features features();

}  // namespace foretell::platform
