// The hash behind the sampler's noise. The torch back end computes the same one.
#pragma once

#include <stdint.h>

namespace {

// `Bits` is uint32_t or a vector of them. Each half of the key goes through a full avalanche.
template <class Bits>
inline Bits noise_bits(Bits token, uint64_t key) {
  for (int half = 0; half < 2; ++half) {
    token ^= uint32_t(key >> 32 * half);
    token = (token ^ token >> 16) * 0x21f0aaadu;
    token = (token ^ token >> 15) * 0x735a2d97u;
    token ^= token >> 15;
  }
  return token;
}

}  // namespace
