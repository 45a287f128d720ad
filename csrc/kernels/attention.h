// Attention of many queries over one head, reading each page once for all of them.
//
// A score's lane is its key's slot, and no sum crosses lanes, so scores do not depend on slots.
// Each query then puts its scores in order of position, and all that follows goes in that order.
#pragma once

#include "kernels/formats.h"
#include "kernels/rows.h"

namespace {

FORETELL_INLINE Floats widen(const int8_t* from) { return to_floats(from_bytes(from)); }
FORETELL_INLINE void narrow(int8_t* to, Floats values) {
  store(to, __builtin_convertvector(to_ints(nearest(values)), Chars));
}

// Asks for a quarter of each of the next four blocks of keys or values, while a kernel sweeps the
// current one. A head's blocks are short and far apart, and memory serves four at once faster.
struct Lookahead {
  static constexpr int kStreams = 4;
  static constexpr int kStepBytes = 64 * kStreams;  // consumed between steps
  uintptr_t addresses[kStreams];
  int pace;  // bytes asked for, for every 64 consumed

  FORETELL_INLINE void step() {
    FORETELL_EACH(i, kStreams) {
      __builtin_prefetch(reinterpret_cast<const void*>(addresses[i]));
      addresses[i] += pace;
    }
  }
};

struct NoLookahead {
  void step() {}
};

// out[rows][width] = factors[rows][depth] * stored[depth][width], summed in order of depth.
template <class Stored>
struct Mix {
  const float* factors;
  size_t factor_stride;
  const Stored* stored;
  int depth, width;
  float* out;
  size_t out_stride;
  bool add;  // to what `out` holds

  static constexpr int kMostRows = 6, kMostVectors = most(kAccumulators / kMostRows, 1);

  // Fewer rows do not repay a widening of its own, during which no arithmetic hides the reading.
  static constexpr int kLeastWidened = 36;

  template <int Rows, int Vectors, class Ahead>
  __attribute__((noinline)) void tile(int row, int column, Ahead& lookahead) const {
    float* corner = out + row * out_stride + column;
    Floats sums[Rows][Vectors] = {};
    if (add) {
      FORETELL_EACH(r, Rows) {
        FORETELL_EACH(v, Vectors) sums[r][v] = load<Floats>(corner + r * out_stride + v * kLanes);
      }
    }
    constexpr int kStep = most(1, Lookahead::kStepBytes / (Vectors * kLanes * sizeof(Stored)));
    const float* own[Rows];
    FORETELL_EACH(r, Rows) {
      own[r] = factors + (row + r) * factor_stride;
      asm("" : "+r"(own[r]));  // or the compiler works each address out again for every product
    }
    const Stored* from = stored + column;
    size_t k = 0, count = depth, stride = width;
    do {  // never empty, and a loop that might be makes the compiler copy the sums to the stack
      Floats run[Vectors];
      FORETELL_EACH(v, Vectors) run[v] = widen(from + v * kLanes);
      if (__builtin_expect(k % kStep == 0, 0)) lookahead.step();
      FORETELL_EACH(r, Rows) {
        Floats factor = splat(own[r][k]);
        FORETELL_EACH(v, Vectors) sums[r][v] = multiply_add(run[v], factor, sums[r][v]);
      }
      from += stride;
    } while (++k < count);
    FORETELL_EACH(r, Rows) {
      FORETELL_EACH(v, Vectors) store(corner + r * out_stride + v * kLanes, sums[r][v]);
    }
  }

  template <int Rows, int Vectors, class Ahead>
  void columns(int row, int column, Ahead& lookahead) const {
    for (; column + Vectors * kLanes <= width; column += Vectors * kLanes) {
      tile<Rows, Vectors>(row, column, lookahead);
    }
    constexpr int kFewer = Vectors > kMostVectors ? Vectors / 2 : 1;
    if constexpr (Vectors > 1) columns<Rows, kFewer>(row, column, lookahead);
  }

  template <class Ahead>
  void sweeps(int rows, Ahead lookahead) const {
    for (int left = parts(rows, kMostRows), row = 0; left; --left) {
      int count = parts(rows - row, left);
      with_constant<kMostRows>(count, [&](auto constant) {
        // Few rows take more columns, or each sum would wait for its own last product.
        constexpr int kRows = constant.value;
        columns<kRows, most(kMostVectors, kRows > 2 ? 1 : 8 / kRows)>(row, 0, lookahead);
      });
      row += count;
    }
  }

  // Many rows share one widening, of a strip small enough to stay in L1.
  void widened(int rows, Lookahead lookahead) const {
    constexpr int kStrip = kMostVectors * kLanes;
    constexpr int kStep = most(1, Lookahead::kStepBytes / (kStrip * sizeof(Stored)));
    alignas(64) float wide[kPage * kStrip];
    for (int column = 0; column < width; column += kStrip) {
      for (int first = 0; first < depth; first += kPage) {
        int own_width = least(kStrip, width - column), own_depth = least(kPage, depth - first);
        for (int k = 0; k < own_depth; ++k) {
          if (k % kStep == 0) lookahead.step();
          for (int i = 0; i < own_width; i += kLanes) {
            store(wide + k * own_width + i, widen(stored + (first + k) * width + column + i));
          }
        }
        Mix<float>{factors + first, factor_stride, wide,       own_depth,
                   own_width,       out + column,  out_stride, add || first}
            .sweeps(rows, NoLookahead{});
      }
    }
  }

  void run(int rows, Lookahead lookahead) const {
    bool widens = sizeof(Stored) < sizeof(float) && rows >= kLeastWidened;
    lookahead.pace = widens ? 64 : parts(64, parts(rows, kMostRows));
    if (widens) widened(rows, lookahead);
    else sweeps(rows, lookahead);
  }
};

template <class Stored>
Stored* keys_of(const Head& head, int page) {
  return reinterpret_cast<Stored*>(head.pages[page] + head.offset);
}

template <class Stored>
Stored* value_at(const Head& head, int slot) {
  return keys_of<Stored>(head, slot / kPage) + (kPage + slot % kPage) * head.width;
}

// Of an int8 cache. That of a slot's value lies kPage after that of its key.
float* scale_of(const Head& head, int slot) {
  return reinterpret_cast<float*>(keys_of<int8_t>(head, slot / kPage) + 2 * kPage * head.width) +
         slot % kPage;
}

// Stores the scale that fits these values to a byte, and returns its inverse.
float fit_to_bytes(const float* values, int count, float* scale) {
  Floats sizes = {};
  for (int i = 0; i < count; i += kLanes)
    sizes = larger(sizes, magnitude(load_some(values + i, count - i)));
  float top = largest(sizes);
  *scale = top / 127;
  return top > 1e-30f ? 127 / top : 0;
}

template <class Stored>
void write_kv_as(const Head& head, int slot, const float* key, const float* value) {
  float key_factor = 1, value_factor = 1;
  if constexpr (sizeof(Stored) == 1) {
    key_factor = fit_to_bytes(key, head.dim, scale_of(head, slot));
    value_factor = fit_to_bytes(value, head.dim, scale_of(head, slot) + kPage);
  }
  Stored* column = keys_of<Stored>(head, slot / kPage) + slot % kPage;
  for (int i = 0; i < head.width; i += kLanes) {
    narrow(value_at<Stored>(head, slot) + i, load_some(value + i, head.dim - i) * value_factor);
    Stored rounded[kLanes];
    narrow(rounded, load_some(key + i, head.dim - i) * key_factor);
    FORETELL_EACH(lane, kLanes) column[(i + lane) * kPage] = rounded[lane];
  }
}

int slot_of(const Lineage& lineage, int position) {
  return position < lineage.trunk ? position : lineage.branch[position - lineage.trunk];
}

int first_seen(const Lineage& lineage, int window) {
  return window ? most(0, lineage.position - lineage.ahead + 1 - window) : 0;
}

// Turns scores by slot into weights by position, for positions [begin, end). Both arrays start at
// `begin`. A position outside the window weighs exactly 0, so it makes no difference where `begin`
// lies. Writes the highest score and the sum of the weights.
void softmax(float* scores, const Lineage& lineage, int begin, int end, Scoring scoring,
             float* out) {
  int count = end - begin, hidden = first_seen(lineage, scoring.window) - begin;
  if (count <= most(0, hidden)) {
    for (int at = 0; at < count; ++at) scores[at] = 0;
    out[0] = out[1] = 0;
    return;
  }
  for (int at = most(begin, lineage.trunk); at < end; ++at) {
    scores[at - begin] = scores[slot_of(lineage, at) - begin];
  }
  if (scoring.cap) scale(scores, count, 1, scoring.cap);
  for (int at = 0; at < hidden; ++at) scores[at] = -kInfinity;
  store(scores + count, splat(-kInfinity));
  float top = maximum(scores, parts(count, kLanes) * kLanes);
  Floats sums = {};
  for (int at = 0; at < count; at += kLanes) {
    Floats weights = exponential(load<Floats>(scores + at) - top);
    store(scores + at, weights);
    sums += weights;
  }
  out[0] = top, out[1] = total(sums);
}

// Calls `body(position, slot, count)` for each run of adjacent slots in positions [at, end).
template <class Body>
FORETELL_INLINE void for_each_run(const Lineage& lineage, int at, int end, Body body) {
  while (at < end) {
    int slot = slot_of(lineage, at);
    int count = most(1, least(kPage - slot % kPage, least(end, lineage.trunk) - at));
    body(at, slot, count);
    at += count;
  }
}

void multiply_each(float* values, const float* factors, int count) {
  for (int i = 0; i < count; ++i) values[i] *= factors[i];
}

template <class Stored>
void attend_as(const Head& head, const Query* queries, int count, Scoring scoring, int span,
               float* scratch, float* partials) {
  auto end_of = [&](const Lineage& lineage) {
    return least(lineage.position + 1, (span + 1) * kSpan);
  };
  // All the queries see positions [begin, shared) in the same slots; none sees a slot past `last`.
  int begin = INT32_MAX, shared = (span + 1) * kSpan, last = 0, final_page = 0;
  for (int i = 0; i < count; ++i) {
    const Lineage& lineage = queries[i].lineage;
    begin = least(begin, most(span * kSpan, first_seen(lineage, scoring.window) / kPage * kPage));
    shared = least(shared, lineage.trunk);
    last = most(last, slot_of(lineage, end_of(lineage) - 1));
    final_page = most(final_page, lineage.position / kPage);
  }
  shared = most(shared, begin);
  int first_page = begin / kPage, pages = most(0, last / kPage + 1 - first_page);
  size_t width = head.width, stride = pages * kPage + kWidestVector, partial = width + 2;
  float* vectors = scratch;                 // [count][width]
  float* scores = vectors + count * width;  // [count][stride]

  // The blocks in the order of their use: the span's keys, its values, and the next span's keys.
  auto after = [&](int block) {
    Lookahead lookahead = {};
    FORETELL_EACH(i, Lookahead::kStreams) {
      int next = block + 1 + i, page = first_page + (next < pages ? next : next - pages);
      size_t size = kPage * width, skipped = size - size * (i + 1) / Lookahead::kStreams;
      bool values = (pages <= next && next < 2 * pages) || page > final_page;
      const Stored* keys = keys_of<Stored>(head, least(page, final_page));
      lookahead.addresses[i] = uintptr_t(keys + values * size + skipped);
    }
    return lookahead;
  };

  memset(partials, 0, sizeof(float) * count * partial);
  for (int i = 0; i < count; ++i) {
    for (int d = 0; d < head.dim; ++d)
      vectors[i * width + d] = queries[i].vector[d] * scoring.scale;
  }
  for (int page = 0; page < pages; ++page) {
    float* out = scores + page * kPage;
    const Stored* keys = keys_of<Stored>(head, first_page + page);
    Mix<Stored>{vectors, width, keys, head.dim, kPage, out, stride, false}.run(count, after(page));
    for (int i = 0; sizeof(Stored) == 1 && i < count; ++i) {
      multiply_each(out + i * stride, scale_of(head, begin + page * kPage), kPage);
    }
  }
  for (int i = 0; i < count; ++i) {
    const Lineage& lineage = queries[i].lineage;
    float* weights = scores + i * stride;
    softmax(weights, lineage, begin, end_of(lineage), scoring, partials + i * partial + width);
    if constexpr (sizeof(Stored) == 1) {
      for_each_run(lineage, begin, end_of(lineage), [&](int at, int slot, int run) {
        multiply_each(weights + at - begin, scale_of(head, slot) + kPage, run);
      });
    }
  }

  auto add_values = [&](int first, int rows, int from, int end) {
    const Lineage& lineage = queries[first].lineage;
    for_each_run(lineage, from, end, [&](int at, int slot, int run) {
      const float* weights = scores + first * stride + (at - begin);
      const Stored* values = value_at<Stored>(head, slot);
      Mix<Stored>{weights, stride, values, run, head.width, partials + first * partial,
                  partial, true}
          .run(rows, after(pages + (slot - begin) / kPage));
    });
  };
  add_values(0, count, begin, shared);
  for (int i = 0; i < count; ++i) add_values(i, 1, shared, end_of(queries[i].lineage));
}

template <class Body>
FORETELL_INLINE void with_stored(Format format, Body body) {
  if (format == Format::f32) body(float{});
  else if (format == Format::f16) body(uint16_t{});
  else body(int8_t{});
}

void write_kv(const Head& head, int slot, const float* key, const float* value) {
  with_stored(head.format,
              [&](auto stored) { write_kv_as<decltype(stored)>(head, slot, key, value); });
}

void attend(const Head& head, const Query* queries, int count, Scoring scoring, int span,
            float* scratch, float* partials) {
  with_stored(head.format, [&](auto stored) {
    attend_as<decltype(stored)>(head, queries, count, scoring, span, scratch, partials);
  });
}

}  // namespace
