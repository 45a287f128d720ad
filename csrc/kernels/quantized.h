// The two ways in which the integer formats scale their dot products.
#pragma once

#include "kernels/levels.h"

namespace {

// Each span's dot products become floats, and are scaled as floats.
template <Format Kind>
struct GroupScaled : Levels<Kind> {
  using Base = Levels<Kind>;
  using Base::kLayout, Base::kMiddle, Base::kSpans, Base::kWords;
  using Dot = typename Base::Dot;
  using Input = GroupScaledInput<typename Dot::Level, kMiddle + Dot::kOffset, kLayout.span>;
  static_assert(kMiddle <= 16, "half a group's products fit 16 bits");
  static_assert(kSpans == 1 || !kLayout.minimums);

  template <Sweep Which, int Rows, int Vectors>
  static FORETELL_INLINE void accumulate(Floats (&sums)[Rows][Vectors], Block<Which> block,
                                         int column, const Input* inputs, int index,
                                         Prefetcher& prefetcher) {
    FORETELL_EACH(span, kSpans) {
      Ints dots[Rows][Vectors];
      Base::multiply_span(dots, block, column, inputs, index, span, prefetcher);
      add_span(sums, dots, block, column, inputs, index, span);
    }
  }

  template <Sweep Which, int Rows, int Vectors>
  static FORETELL_INLINE void add_span(Floats (&sums)[Rows][Vectors],
                                       const Ints (&dots)[Rows][Vectors], Block<Which> block,
                                       int column, const Input* inputs, int index, int span) {
    FORETELL_EACH(v, Vectors) {
      int own = column + v * kLanes;
      Floats offsets = {};
      Floats scales = Base::once(block, index, kWords + span, own, [&]() FORETELL_ALWAYS {
        return Base::factors(block.packed, index, span, own);
      });
      if constexpr (kLayout.minimums) {  // the dot products counted the levels from the middle
        offsets = Base::once(block, index, kWords + 1, own, [&]() FORETELL_ALWAYS {
          return multiply_add(scales, splat(kMiddle), -Base::factors(block.packed, index, 1, own));
        });
      }
      FORETELL_EACH(r, Rows) {
        Floats scale = scales * inputs[r].scales[index];
        sums[r][v] = multiply_add(to_floats(Dot::finish(dots[r][v])), scale, sums[r][v]);
        if constexpr (kLayout.minimums) {
          sums[r][v] = multiply_add(offsets, splat(inputs[r].totals[index]), sums[r][v]);
        }
      }
    }
  }
};

// The K-quants. Scales and minimums are integers, so a block's sum becomes a float only at its end.
template <Format Kind>
struct BlockScaled : Levels<Kind> {
  using Base = Levels<Kind>;
  using Base::kLayout, Base::kMiddle, Base::kSpans, Base::kWords;
  using Input = BlockScaledInput<kLayout.minimums ? 0 : kMiddle, kLayout.span,
                                 kLayout.minimums ? 2 * kMiddle - 1 : kMiddle>;

  template <int Rows, int Vectors, Sweep Which>
  static FORETELL_INLINE void add_block(Block<Which> block, int groups, int column,
                                        const Input* inputs, float* sums, Prefetcher& prefetcher) {
    bool graded = false;  // where a row is not, its multiples are 1
    FORETELL_EACH(r, Rows) graded |= inputs[r].graded;
    Ints products[Rows][Vectors] = {};
    int index = 0;
    do {
      FORETELL_EACH(span, kSpans) {
        Ints dots[Rows][Vectors];
        Base::multiply_span(dots, block, column, inputs, index, span, prefetcher);
        Words scales[Vectors];
        FORETELL_EACH(v, Vectors) scales[v] = scales_of(block, index, span, column + v * kLanes);
        if (graded) add_span<true>(products, dots, scales, inputs, index);
        else add_span<false>(products, dots, scales, inputs, index);
      }
    } while (++index < groups);

    Ints minimums[Rows][Vectors] = {};
    if constexpr (kLayout.minimums) add_minimums(minimums, block, groups, column, inputs);
    FORETELL_EACH(v, Vectors) {
      int own = column + v * kLanes;
      Floats unit = Base::units(block.packed, 0, own);
      Floats minimum_unit = kLayout.minimums ? -Base::units(block.packed, kSpans, own) : Floats{};
      FORETELL_EACH(r, Rows) {
        Floats value = to_floats(products[r][v]) * unit;
        if (kLayout.minimums) value = multiply_add(to_floats(minimums[r][v]), minimum_unit, value);
        float* sum = sums + r * kPanel + own;
        store(sum, multiply_add(value, splat(inputs[r].scale), load<Floats>(sum)));
      }
    }
  }

  template <Sweep Which>
  static FORETELL_INLINE Words scales_of(Block<Which> block, int index, int span, int column) {
    return Base::once(block, index, kWords + span, column, [&]() FORETELL_ALWAYS {
      return as_scales(Base::counts(Base::group_at(block.packed, index), span, column));
    });
  }

  template <bool Graded, int Rows, int Vectors>
  static FORETELL_INLINE void add_span(Ints (&products)[Rows][Vectors],
                                       const Ints (&dots)[Rows][Vectors],
                                       const Words (&scales)[Vectors], const Input* inputs,
                                       int index) {
    FORETELL_EACH(r, Rows) {
      Words multiple = splat_word(inputs[r].multiples + index);
      FORETELL_EACH(v, Vectors) {
        Words own = Graded ? multiplied(scales[v], multiple) : scales[v];
        products[r][v] = add_scaled(products[r][v], dots[r][v], own);
      }
    }
  }

  // Minimums meet the inputs' totals two spans at a time.
  template <Sweep Which, int Rows, int Vectors>
  static FORETELL_INLINE void add_minimums(Ints (&products)[Rows][Vectors], Block<Which> block,
                                           int groups, int column, const Input* inputs) {
    int index = 0;
    do {
      const uint8_t* group = Base::group_at(block.packed, index);
      // A group past the last totals 0, so any minimums will do for it.
      const uint8_t* next = kSpans == 1 && index + 1 < groups ? group + Base::kBytes : group;
      Words minimums[Vectors];
      FORETELL_EACH(v, Vectors) {
        int own = column + v * kLanes;
        minimums[v] = Base::once(block, index, kWords + kSpans, own, [&]() FORETELL_ALWAYS {
          return paired(Base::counts(group, kSpans, own), Base::counts(next, 2 * kSpans - 1, own));
        });
      }
      FORETELL_EACH(r, Rows) {
        Words totals = splat_word(inputs[r].totals + index * kSpans);
        FORETELL_EACH(v, Vectors) products[r][v] = dot_shorts(products[r][v], minimums[v], totals);
      }
    } while ((index += 2 / kSpans) < groups);
  }
};

}  // namespace
