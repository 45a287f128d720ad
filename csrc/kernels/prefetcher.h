// Asking for weights before they are read.
#pragma once

#include "kernels/arithmetic.h"

namespace {

// How a product asks for memory: at an even pace while it sweeps the same data `sweeps` times, so
// that the bus never idles behind the arithmetic.
struct Pacing {
  static constexpr int kStep = 256;         // bytes asked for at a time: four cache lines
  static constexpr int kMemoryPage = 4096;  // a processor's own prefetcher follows a stream in each
  static constexpr int kFine = 1 << 16;     // the pace is a fraction of this

  Pacing(Prefetch choice, int sweeps)
      : distance(choice.distance), pace(parts(kFine, sweeps)),
        window(choice.streams * kMemoryPage - 1), shift(choice.streams / 2),
        second(choice.streams == 4 ? kMemoryPage : 64),
        third(choice.streams == 1 ? 128 : choice.streams / 2 * kMemoryPage),
        into_l1(choice.into_l1) {}

  // The bytes that fall due while a sweep consumes so many.
  size_t share(size_t bytes) const { return (pace * bytes + kFine - 1) / kFine; }

  size_t distance, pace;
  size_t window, shift;  // the streams' pages, as a mask, and the logarithm of their number
  size_t second, third;  // from a step's first line to its others
  bool into_l1;
};

#ifdef FORETELL_PANEL_STREAMS

// One stream, with no branch to push sums out of 16 registers. On Zen 3, going through pages side
// by side gains nothing; reading two panels by turns does, for up to so many rows of bf16.
constexpr int kPairedRows = 4;

class Prefetcher {
 public:
  static constexpr bool kTunable = false;
  static constexpr int kRunBytes = 64;    // consumed at a time, where a kernel is free to choose
  static constexpr int kDistance = 1024;  // whatever was chosen: on Zen 3, further ahead is slower

  Prefetcher(const Pacing& pacing, uintptr_t start) : pacing_(pacing), due_(start + kDistance) {}

  template <int Bytes>
  FORETELL_INLINE void consumed() {
    constexpr int kLines = parts(Bytes, 64);
    FORETELL_EACH(line, kLines) {
      __builtin_prefetch(reinterpret_cast<const void*>(due_ + 64 * line));
    }
    due_ += pacing_.share(Bytes);
  }

 private:
  const Pacing pacing_;
  uintptr_t due_;
};

#else

constexpr int kPairedRows = 0;

class Prefetcher {
 public:
  static constexpr bool kTunable = true;
  static constexpr int kStep = Pacing::kStep, kRunBytes = 2 * kStep;

  Prefetcher(const Pacing& pacing, uintptr_t start)
      : pacing_(pacing), due_(start + pacing.distance), next_((due_ + kStep - 1) / kStep * kStep) {}

  // With several streams, it goes through that many pages side by side.
  template <int Bytes>
  FORETELL_INLINE void consumed() {
    for (due_ += pacing_.share(Bytes); next_ < due_; next_ += kStep) {
      uintptr_t line = (next_ & ~pacing_.window) + ((next_ & pacing_.window) >> pacing_.shift);
      if (pacing_.into_l1) ask<3>(line);
      else ask<2>(line);
    }
  }

 private:
  template <int Locality>
  FORETELL_INLINE void ask(uintptr_t line) const {
    FORETELL_EACH(i, 4) {
      uintptr_t own = line + i % 2 * pacing_.second + i / 2 * pacing_.third;
      __builtin_prefetch(reinterpret_cast<const void*>(own), 0, Locality);
    }
  }

  const Pacing pacing_;
  uintptr_t due_, next_;
};

#endif

}  // namespace
