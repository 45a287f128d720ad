// The quantized blocks of GGUF files, moved into our layouts with no change to any number.
#pragma once

#include <vector>

#include "codings.h"

namespace foretell {

struct GgmlType {
  const char* name;
  Format format;      // that holds it
  int inputs, bytes;  // of one block
  double bits;        // for each weight, once repacked
  // Fills a zeroed panel from up to kPanel rows; a null row is zero. False if a scale is not
  // finite.
  bool (*repack)(const uint8_t* const* rows, int inputs, uint8_t* panel);
};

const std::vector<GgmlType>& ggml_types();

}  // namespace foretell
