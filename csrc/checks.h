// Every argument from Python is checked before a kernel sees it.
#pragma once

#include <stdexcept>

namespace foretell {

constexpr int kLargestSize = 1 << 22;  // of any dimension: keeps index arithmetic within an int

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Number>
bool is_size(Number number) {
  return number > 0 && number <= kLargestSize;
}

constexpr int round_up(int count, int step) { return (count + step - 1) / step * step; }

}  // namespace foretell
