// Floating-point weights into the integer formats: a search for each span's scale and minimum.
#pragma once

#include "kernels/formats.h"

namespace {

template <Format Kind>
struct Rounding {
  static constexpr Layout kLayout = layout_of(Kind);
  static constexpr int kSpan = kLayout.span, kSpans = kGroup / kSpan;
  static constexpr float kHalf = 1 << (kLayout.bits - 1), kTop = 2 * kHalf - 1;

  struct Fit {
    Floats scale, minimum;
  };

  static Floats ratio(Floats top, Floats bottom) {
    return choose(bottom == 0.0f, Floats{}, top / bottom);
  }

  static Floats level(Floats weights, Fit fit) {
    if (kLayout.minimums) return nearest(clamp(ratio(weights + fit.minimum, fit.scale), 0, kTop));
    return nearest(clamp(ratio(weights, fit.scale), kLayout.bits == 8 ? -127 : -kHalf, kHalf - 1));
  }

  // With few levels it pays to try several scales, each refitted by least squares.
  static Fit fit_around_zero(const Floats* weights) {
    Floats peak = {};
    FORETELL_EACH(k, kSpan)
      peak = choose(magnitude(weights[k]) > magnitude(peak), weights[k], peak);
    if (kLayout.bits == 8) return {peak / 127.0f, Floats{}};
    Floats best = {}, best_fit = {};
    for (float reach = kLayout.bits == 4 ? 6.8f : kHalf - 2; reach < kHalf + 1.3f; reach += 0.3f) {
      Floats cross = {}, squares = splat(1e-9f);
      for (int k = 0; k < kSpan; ++k) {
        Floats own = level(weights[k], {peak / -reach, Floats{}});
        cross += own * weights[k];
        squares += own * own;
      }
      Floats fit = cross * cross / squares;
      best = choose(fit > best_fit, cross / squares, best);
      best_fit = larger(best_fit, fit);
    }
    return {best, Floats{}};
  }

  // The same over both ends of the range, each moved in or out by a part of a level.
  static Fit fit_range(const Floats* weights) {
    Floats low = weights[0], high = low, mean = {};
    FORETELL_EACH(k, kSpan) {
      low = -larger(-low, -weights[k]);
      high = larger(high, weights[k]);
      mean += weights[k] / float(kSpan);
    }
    Fit best = {Floats{}, -mean};
    Floats best_fit = {};
    auto consider = [&](Floats inverse, Floats start) {
      Floats sum = {}, squares = {}, cross = {};
      for (int k = 0; k < kSpan; ++k) {
        Floats own = multiply_add(weights[k], inverse, start);
        own = own > 0.0f ? own : Floats{};  // so written, each is one instruction
        own = nearest(own < kTop ? own : splat(kTop));
        sum += own;
        squares = multiply_add(own, own, squares);
        cross = multiply_add(own, weights[k], cross);
      }
      cross -= sum * mean;
      Floats scale = ratio(cross, squares - sum * sum / float(kSpan));
      Ints better = scale * cross > best_fit;
      best = {choose(better, scale, best.scale),
              choose(better, scale * sum / float(kSpan) - mean, best.minimum)};
      best_fit = larger(best_fit, scale * cross);
    };
    for (float below = -0.3f; below < 0.9f; below += 0.33f) {
      for (float above = -0.3f; above < 0.9f; above += 0.33f) {
        Floats inverse = ratio(splat(kTop + below + above), high - low);
        consider(inverse, -low * inverse - below);
      }
    }
    consider(ratio(splat(1), best.scale), ratio(best.minimum, best.scale));
    return best;
  }

  // Stores one number of every span, and rounds each to what was stored.
  static void store_factors(Fit* fits, Floats Fit::* member, int groups, int column,
                            uint8_t* block) {
    bool minimums = member == &Fit::minimum;
    Floats unit = {};
    if (is_nested(kLayout)) {
      for (int i = 0; i < groups * kSpans; ++i) unit = larger(unit, magnitude(fits[i].*member));
      Shorts stored = saturate_f16(unit / 127.0f + 0x1p-25f);  // a subnormal must not round down
      store(block + 2 * (minimums * kPanel + column), stored);
      unit = from_f16(stored);
    }
    for (int i = 0; i < groups * kSpans; ++i) {
      uint8_t* at =
          group_at(block, i / kSpans) + scale_at(kLayout, minimums ? kSpans : i % kSpans, column);
      Floats& value = fits[i].*member;
      if (is_nested(kLayout)) {
        Floats count = nearest(clamp(ratio(value, unit), -127, 127));
        store(at, __builtin_convertvector(to_ints(count), Chars));
        value = count * unit;
      } else {
        store(at, saturate_f16(value));
        value = from_f16(saturate_f16(value));
      }
    }
  }

  static uint8_t* group_at(uint8_t* block, int index) {
    return block + header_bytes(kLayout) + index * group_bytes(kLayout);
  }

  static void pack(const Tile* tiles, int groups, int column, uint8_t* block) {
    Fit fits[kBlockGroups * kSpans];
    for (int i = 0; i < groups * kSpans; ++i) {
      const Floats* weights = tiles[i / kSpans] + i % kSpans * kSpan;
      fits[i] = kLayout.minimums ? fit_range(weights) : fit_around_zero(weights);
    }
    store_factors(fits, &Fit::scale, groups, column, block);
    if (kLayout.minimums) store_factors(fits, &Fit::minimum, groups, column, block);
    for (int group = 0; group < groups; ++group) {
      Words quads[8] = {};
      for (int k = 0; k < kGroup; ++k) {
        Ints own = to_ints(level(tiles[group][k], fits[group * kSpans + k / kSpan]));
        own += kLayout.minimums ? 0 : middle_level(kLayout);
        quads[k / 4] |= Words(own & 0xff) << (k % 4 * 8);
      }
      store_levels(kLayout, quads, column, group_at(block, group));
    }
  }
};

}  // namespace
