// A block of one row's inputs, rounded to integers from -127 to 127. What it is rounded to depends
// on that block alone, so rows do not affect each other.
#pragma once

#include "kernels/dots.h"
#include "kernels/formats.h"

namespace {

constexpr int kGroupVectors = kGroup / kLanes;
constexpr float kLeastScale = 1e-32f;  // inputs that need less count as zeros

// `Offset` is what the dot products see added to each weight's level.
template <class Level, int Offset, int Span>
struct RoundedInput {
  static constexpr int kWords = kGroup * sizeof(Level) / 4;  // in a group
  static constexpr int kSpans = kGroup / Span;

  Level values[kBlock];
  int32_t starts[Offset ? kBlockGroups * kSpans : 1];  // of the dot products, to cancel the offset

  FORETELL_INLINE Words word(int group, int index) const {
    return splat_word(values + group * kGroup + index * 4 / sizeof(Level));
  }

  FORETELL_INLINE Ints start(int group, int span) const {
    if constexpr (Offset) return starts[group * kSpans + span] + Ints{};
    else return Ints{};
  }

  static FORETELL_INLINE float peak(const Floats* group) {
    Floats sizes = {};
    FORETELL_EACH(i, kGroupVectors) sizes = larger(sizes, magnitude(group[i]));
    return largest(sizes);
  }

  // `totals` gets the sum of each span's levels.
  FORETELL_INLINE void round(int group, const Floats* from, float inverse, int (&totals)[kSpans]) {
    typedef Level Levels __attribute__((vector_size(kLanes * sizeof(Level))));
    Ints sums[kSpans] = {};
    FORETELL_EACH(i, kGroupVectors) {
      Ints levels = Ints(Words(from[i] * inverse + kRounder) << 24) >> 24;
      store(values + group * kGroup + i * kLanes, __builtin_convertvector(levels, Levels));
      sums[i * kLanes / Span] += levels;
    }
    FORETELL_EACH(span, kSpans) {
      if constexpr (Offset) starts[group * kSpans + span] = as_dots(-Offset * sums[span]);
      totals[span] = total(sums[span]);
    }
  }
};

// With a float scale for each group.
template <class Level, int Offset, int Span>
struct GroupScaledInput : RoundedInput<Level, Offset, Span> {
  float scales[kBlockGroups];
  float totals[kBlockGroups];  // of the inputs as rounded, for minimums that span a group

  void set(const Floats* from) {
    for (int group = 0; group < kBlockGroups; ++group, from += kGroupVectors) {
      float top = this->peak(from), scale = scales[group] = top / 127;
      int sums[kGroup / Span];
      this->round(group, from, scale > kLeastScale ? 127 / top : 0, sums);
      totals[group] = scale * sums[0];
    }
  }
};

// With one float scale, so that a block's products can be summed as integers. The scale is large
// enough for a span's product with levels of up to `Reach` to fit 16 bits.
//
// An outlier would leave the other groups few levels. Such a block is `graded`: it has a finer
// scale, and each group takes the multiple of it that it needs.
template <int Offset, int Span, int Reach>
struct BlockScaledInput : RoundedInput<int8_t, Offset, Span> {
  static constexpr int kMostMultiple = 15;
  // The most that a span's sizes may sum to, so that its total times a multiple fits 16 bits too.
  // Rounding adds up to a half to each.
  static constexpr int kMostSum = INT16_MAX / most(Reach, kMostMultiple) - Span / 2 - 1;
  // Grading costs a tenth more arithmetic, so it must cut the rounding's variance to this share.
  // That grades a fifth of real models' blocks, and removes four fifths of what one scale loses.
  static constexpr float kWorthGrading = 0.2f;

  float scale;
  bool graded;
  uint32_t multiples[kBlockGroups];  // in the form of as_scales
  int16_t totals[kBlock / Span];     // of the inputs, in units of the scale, for the minimums

  void set(const Floats* from) {
    float needs[kBlockGroups], top = kLeastScale, variance = 0;
    for (int group = 0; group < kBlockGroups; ++group) {
      needs[group] = least_scale(from + group * kGroupVectors);
      top = needs[group] > top ? needs[group] : top;
    }
    for (float& need : needs) need /= top, variance += need * need / kBlockGroups;
    graded = variance < kWorthGrading;
    int steps = graded ? kMostMultiple : 1;
    scale = top / steps;
    for (int group = 0; group < kBlockGroups; ++group, from += kGroupVectors) {
      int multiple = needs[group] < 1 ? least(1 + int(needs[group] * steps), steps) : steps;
      multiples[group] = multiple * kScaleOne;
      int sums[kGroup / Span];
      this->round(group, from, 1 / (scale * multiple), sums);
      if constexpr (!Offset) {
        FORETELL_EACH(span, kGroup / Span) {
          totals[group * kGroup / Span + span] = int16_t(multiple * sums[span]);
        }
      }
    }
  }

  static FORETELL_INLINE float least_scale(const Floats* group) {
    float scale = BlockScaledInput::peak(group) * (1.0f / 127);
    FORETELL_EACH(span, kGroup / Span) {
      Floats sizes = {};
      FORETELL_EACH(i, Span / kLanes) sizes += magnitude(group[span * Span / kLanes + i]);
      float own = total(sizes) * (1.0f / kMostSum);
      scale = own > scale ? own : scale;
    }
    return scale;
  }
};

}  // namespace
