// Attention of many queries over one head, reading each page once for all of them.
//
// A score's lane is its key's slot, and no sum crosses lanes, so scores do not depend on slots.
// Each query then puts its scores in order of position, and all that follows goes in that order.
#pragma once

#include "kernels/formats.h"
#include "kernels/rows.h"

namespace {

// out[rows][width] += factors[rows][depth] * stored[depth][width], summed in order of depth.
template <class Stored>
struct Mix {
  const float* factors;
  size_t factor_stride;
  const Stored* stored;
  int depth, width;
  float* out;
  size_t out_stride;

  static constexpr int kMostRows = 6, kMostVectors = most(kAccumulators / kMostRows, 1);

  template <int Rows, int Vectors>
  __attribute__((noinline)) void tile(int row, int column, Prefetcher& shared) const {
    Prefetcher prefetcher = shared;
    float* corner = out + row * out_stride + column;
    Floats sums[Rows][Vectors];
    FORETELL_EACH(r, Rows) {
      FORETELL_EACH(v, Vectors) sums[r][v] = load<Floats>(corner + r * out_stride + v * kLanes);
    }
    for (int k = 0; k < depth; ++k) {
      Floats run[Vectors];
      FORETELL_EACH(v, Vectors) run[v] = widen(stored + k * width + column + v * kLanes);
      prefetcher.consumed<Vectors * kLanes * sizeof(Stored)>();
      FORETELL_EACH(r, Rows) {
        Floats factor = splat(factors[(row + r) * factor_stride + k]);
        FORETELL_EACH(v, Vectors) sums[r][v] = multiply_add(run[v], factor, sums[r][v]);
      }
    }
    FORETELL_EACH(r, Rows) {
      FORETELL_EACH(v, Vectors) store(corner + r * out_stride + v * kLanes, sums[r][v]);
    }
    shared = prefetcher;
  }

  void run(int rows, const void* needed_next) const {
    Prefetcher prefetcher(needed_next, 0, parts(rows, kMostRows));
    for (int row = 0; row < rows; row += kMostRows) {
      with_constant<kMostRows>(least(kMostRows, rows - row), [&](auto count) {
        constexpr int kRows = count.value;
        int column = 0;
        for (; column + kMostVectors * kLanes <= width; column += kMostVectors * kLanes) {
          tile<kRows, kMostVectors>(row, column, prefetcher);
        }
        for (; column < width; column += kLanes) tile<kRows, 1>(row, column, prefetcher);
      });
    }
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

template <class Stored>
void write_kv_as(const Head& head, int slot, const float* key, const float* value) {
  Stored* column = keys_of<Stored>(head, slot / kPage) + slot % kPage;
  for (int i = 0; i < head.width; i += kLanes) {
    narrow(value_at<Stored>(head, slot) + i, load_some(value + i, head.dim - i));
    Stored rounded[kLanes];
    narrow(rounded, load_some(key + i, head.dim - i));
    FORETELL_EACH(lane, kLanes) column[(i + lane) * kPage] = rounded[lane];
  }
}

int slot_of(const Lineage& lineage, int position) {
  return position < lineage.trunk ? position : lineage.branch[position - lineage.trunk];
}

int first_seen(const Lineage& lineage, int window) {
  return window ? most(0, lineage.position + 1 - window) : 0;
}

// Turns scores by slot into weights by position, from `begin` on, and returns their sum. A position
// outside the window weighs exactly 0, so it makes no difference where `begin` lies.
float softmax(float* scores, const Lineage& lineage, int begin, Scoring scoring) {
  int end = lineage.position + 1;
  for (int at = most(begin, lineage.trunk); at < end; ++at)
    scores[at] = scores[slot_of(lineage, at)];
  if (scoring.cap) scale(scores + begin, end - begin, 1, scoring.cap);
  for (int at = begin; at < first_seen(lineage, scoring.window); ++at) scores[at] = -kInfinity;
  store(scores + end, splat(-kInfinity));
  float top = maximum(scores + begin, parts(end - begin, kLanes) * kLanes);
  Floats sums = {};
  for (int at = begin; at < end; at += kLanes) {
    Floats weights = exponential(load<Floats>(scores + at) - top);
    store(scores + at, weights);
    sums += weights;
  }
  return total(sums);
}

// Adds the weighted values at positions [at, end) of a lineage, a run of adjacent slots at a time.
template <class Stored>
void add_values(const Head& head, const Lineage& lineage, int at, int end, const float* weights,
                size_t stride, int rows, float* out) {
  while (at < end) {
    int slot = slot_of(lineage, at);
    int run = most(1, least(kPage - slot % kPage, least(end, lineage.trunk) - at));
    const Stored* values = value_at<Stored>(head, slot);
    Mix<Stored> mix{weights + at, stride, values, run, head.width, out, size_t(head.width)};
    at += run;
    mix.run(rows, at < end ? value_at<Stored>(head, slot_of(lineage, at)) : values);
  }
}

template <class Stored>
void attend_as(const Head& head, const Query* queries, int count, Scoring scoring, float* scratch) {
  // All the queries see positions [begin, shared) in the same slots; none sees a slot past `last`.
  int begin = INT32_MAX, shared = INT32_MAX, last = 0;
  for (int i = 0; i < count; ++i) {
    const Lineage& lineage = queries[i].lineage;
    begin = least(begin, first_seen(lineage, scoring.window) / kPage * kPage);
    shared = least(shared, lineage.trunk);
    last = most(last, slot_of(lineage, lineage.position));
  }
  shared = most(shared, begin);
  int pages = last / kPage + 1;
  size_t width = head.width, stride = pages * kPage + kWidestVector;
  float* vectors = scratch;                // [count][width]
  float* mixed = vectors + count * width;  // [count][width]
  float* scores = mixed + count * width;   // [count][stride]
  float* sums = scores + count * stride;   // [count]

  memset(mixed, 0, sizeof(float) * count * width);
  for (int i = 0; i < count; ++i) {
    for (int d = 0; d < head.dim; ++d)
      vectors[i * width + d] = queries[i].vector[d] * scoring.scale;
  }
  for (int page = begin / kPage; page < pages; ++page) {
    float* out = scores + page * kPage;
    for (int i = 0; i < count; ++i) {
      FORETELL_EACH(v, kPage / kLanes) store(out + i * stride + v * kLanes, Floats{});
    }
    Mix<Stored>{vectors, width, keys_of<Stored>(head, page), head.dim, kPage, out, stride}.run(
        count, page + 1 < pages ? keys_of<Stored>(head, page + 1) : value_at<Stored>(head, begin));
  }
  for (int i = 0; i < count; ++i) {
    sums[i] = softmax(scores + i * stride, queries[i].lineage, begin, scoring);
  }
  add_values<Stored>(head, queries[0].lineage, begin, shared, scores, stride, count, mixed);
  for (int i = 0; i < count; ++i) {
    const Lineage& lineage = queries[i].lineage;
    float* own = mixed + i * width;
    add_values<Stored>(head, lineage, shared, lineage.position + 1, scores + i * stride, 0, 1, own);
    float inverse = 1 / sums[i];
    for (int d = 0; d < head.dim; ++d) queries[i].out[d] = own[d] * inverse;
  }
}

void write_kv(const Head& head, int slot, const float* key, const float* value) {
  (head.wide ? write_kv_as<float> : write_kv_as<uint16_t>)(head, slot, key, value);
}

void attend(const Head& head, const Query* queries, int count, Scoring scoring, float* scratch) {
  (head.wide ? attend_as<float> : attend_as<uint16_t>)(head, queries, count, scoring, scratch);
}

}  // namespace
