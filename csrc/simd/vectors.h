// Register-wide vectors with the compiler's own operators. An instruction set's header defines
// FORETELL_LANES, includes this file and adds what operators cannot express.
#pragma once

#include <stdint.h>
#include <string.h>

#define FORETELL_ALWAYS __attribute__((always_inline))
#define FORETELL_INLINE inline FORETELL_ALWAYS
#define FORETELL_UNROLL _Pragma("GCC unroll 32")

// Internal linkage throughout, so the linker never swaps one set's code for another's.
namespace {

constexpr int kLanes = FORETELL_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef int8_t Chars __attribute__((vector_size(kLanes)));

template <class Vector>
FORETELL_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
FORETELL_INLINE void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

FORETELL_INLINE Floats splat(float value) { return value - Floats{}; }
FORETELL_INLINE Words splat_word(const void* from) { return load<uint32_t>(from) + Words{}; }
FORETELL_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

FORETELL_INLINE Floats choose(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }

}  // namespace
