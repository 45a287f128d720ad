// The quantized blocks of GGUF files, moved into our layouts with no change to any number.
#pragma once

#include "layouts.h"

namespace foretell {

enum class Ggml { Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS };

struct GgmlType {
  Format format;      // that holds it
  int inputs, bytes;  // of one block
  // Fills a zeroed panel from up to kPanel rows; a null row is zero. False if a scale is not
  // finite.
  bool (*repack)(const uint8_t* const* rows, int inputs, uint8_t* panel);
};

const GgmlType& ggml_type(Ggml);

}  // namespace foretell
