// Rotary position embeddings (RoPE).
#pragma once

#include <cmath>
#include <vector>

namespace foretell {

// Rotates the first size() values of a head, in pairs that lie half of that apart.
struct Rope {
  std::vector<float> frequencies;  // radians a position, for each pair
  float scale;                     // YaRN's and LongRoPE's attention factor

  int size() const { return 2 * int(frequencies.size()); }

  // Writes the cosines at a position, and then the sines.
  void angles(int position, float* out) const {
    size_t half = frequencies.size();
    for (size_t i = 0; i < half; ++i) {
      float angle = float(position) * frequencies[i];  // in float, as models were trained
      out[i] = std::cos(angle) * scale;
      out[half + i] = std::sin(angle) * scale;
    }
  }
};

}  // namespace foretell
