// Causal attention with a running softmax. Each query has Width vector lanes, which take turns at its columns.
// In prefill that is one, so nothing is summed across lanes. In decoding there are too few queries to fill a vector.
#pragma once

#include "../loops.h"
#include "float_product.h"
#include "vector.h"

namespace moejax {
namespace {

constexpr int kRowMultiple = 8;  // of both the head size and the padded number of keys

// result[row] = result[row] * keep + sum over i of a[row * row_stride + i * step...] * b[i]; no keep means 0.
// With few queries the cache is the limit, so its next block, at `upcoming`, is fetched a little at each step.
template <int Vectors, int Width>
ALWAYS_INLINE void multiply_queries(const float* a, int row_stride, int step, int rows, int depth,
                                    const Floats (*b)[Vectors], const Floats* keep, Floats (*result)[Vectors],
                                    const char* upcoming) {
  constexpr int kRows = Vectors == 1 ? 8 : 4;
  for (int first = 0; first < rows; first += kRows) {
    Floats totals[kRows][Vectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] = keep ? result[first + r][v] * keep[v] : Floats{};
    }
    for (int i = 0; i < depth; ++i, upcoming += kRows * Width * 2) {
      prefetch(upcoming, kRows * Width * 2);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats factor = load_repeated<Width>(a + (first + r) * row_stride + i * step);
        UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] += b[i][v] * factor;
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < Vectors; ++v) result[first + r][v] = totals[r][v];
    }
  }
}

constexpr int kCacheRowStride = kWidestHead + kLanes;  // not a power of two, which would crowd a few cache sets

template <Storage S>
void widen_rows(const QueryBlock& block, const void* cache, int first, int count, float* rows) {
  const int size = block.head_size;
  for (int r = 0; r < count; ++r) {
    const int64_t start = int64_t{first + r} * size;
    float* row = rows + r * kCacheRowStride;
    int c = 0;
    for (; c + kLanes <= size; c += kLanes) store(row + c, load_floats<S>(cache, start + c));
    if (c < size) store(row + c, load_last_floats<S>(cache, start + c, size - c));
  }
  for (int r = count; r % kRowMultiple; ++r) __builtin_memset(rows + r * kCacheRowStride, 0, sizeof(float) * size);
}

template <int Vectors, int Width>
void attend_lanes(const QueryBlock& block, int first_query, int count) {
  const int size = block.head_size, row_bytes = size * (block.storage == Storage::kFloat32 ? 4 : 2);
  const auto block_after = [&](const void* cache, int64_t first) {
    return static_cast<const char*>(cache) + (first + kBlockKeys) * row_bytes;
  };
  const auto widen_cache = block.storage == Storage::kFloat32 ? widen_rows<Storage::kFloat32> : widen_rows<Storage::kBfloat16>;
  const auto offset_of = [&](int query) { return query / block.group * block.query_stride + query % block.group * size; };
  Floats queries[kWidestHead][Vectors], results[kWidestHead][Vectors], scores[kBlockKeys][Vectors];
  Floats largest[Vectors], total[Vectors] = {}, keep[Vectors];
  Ints positions[Vectors] = {}, firsts[Vectors] = {};
  alignas(Floats) float rows[kBlockKeys * kCacheRowStride];

  const auto fetch_first_block = [&](const void* cache) {
    const int keys = smaller(kBlockKeys, block.start + 1 - block.first_key);
    prefetch(block_after(cache, block.first_key - kBlockKeys), keys * row_bytes);
  };
  fetch_first_block(block.keys), fetch_first_block(block.values);
  __builtin_memset(queries, 0, size / Width * sizeof queries[0]);
  for (int lane = 0; lane < count * Width; ++lane) {
    const int q = first_query + lane / Width;
    const float* query = block.queries + offset_of(q) + lane % Width;
    for (int c = 0; c < size / Width; ++c) queries[c][lane / kLanes][lane % kLanes] = query[c * Width] * block.scale;
    positions[lane / kLanes][lane % kLanes] = block.start + q / block.group;
    if (block.firsts) firsts[lane / kLanes][lane % kLanes] = block.firsts[q / block.group];
  }
  for (int v = 0; v < Vectors; ++v) largest[v] = splat(-__FLT_MAX__);  // finite, since a query may see none of a block

  const int stop = smaller(block.key_limit, block.start + (first_query + count - 1) / block.group + 1);
  const int begin = larger(block.first_key, int{firsts[0][0]});
  for (int first = begin; first < stop; first += kBlockKeys) {
    const int keys = smaller(kBlockKeys, stop - first);
    // Rows that need no widening or padding are read where they are, unless their stride would crowd a few cache sets.
    const bool in_place = Vectors > 1 && block.storage == Storage::kFloat32 && keys % kRowMultiple == 0 && size % 32;
    const int stride = in_place ? size : kCacheRowStride;
    const auto rows_of = [&](const void* cache) -> const float* {
      if (in_place) return static_cast<const float*>(cache) + int64_t{first} * size;
      widen_cache(block, cache, first, keys, rows);
      return rows;
    };
    multiply_queries<Vectors, Width>(rows_of(block.keys), stride, Width, keys, size / Width, queries, nullptr, scores,
                                     block_after(block.keys, first));
    for (int v = 0; v < Vectors; ++v) {
      // For the softmax, a query's lanes are Width keys.
      Floats peak = largest[v], sum{};
      for (int k = 0; k < keys; k += Width) {
        const Floats whole = sum_runs<Width>(&scores[k][v], Vectors);
        const Ints key = first + k + kLaneNumbers % Width;
        scores[k][v] = (key >= firsts[v]) & (key <= positions[v]) ? whole : splat(-__builtin_inff());
        peak = larger(peak, scores[k][v]);
      }
      peak = reduce_runs<Width>(peak, kLarger);
      for (int k = 0; k < keys; k += Width) {
        const Floats shares = exponential(scores[k][v] - peak);
        UNROLL for (int i = 0; i < Width; ++i) scores[k + i][v] = shuffle(shares, (kLaneNumbers & -Width) + i);
        sum += shares;
      }
      keep[v] = exponential(largest[v] - peak);
      total[v] = total[v] * keep[v] + reduce_runs<Width>(sum, kAdd);
      largest[v] = peak;
    }
    multiply_queries<Vectors, Width>(rows_of(block.values), Width, stride, size / Width, keys, scores,
                                     first > begin ? keep : nullptr, results, block_after(block.values, first));
  }

  for (int lane = 0; lane < count * Width; ++lane) {
    const int q = first_query + lane / Width, v = lane / kLanes, at = lane % kLanes;
    float* result = block.results + offset_of(q) + lane % Width;
    const float inverse = 1 / total[v][at];
    for (int c = 0; c < size / Width; ++c) result[c * Width] = results[c][v][at] * inverse;
    if (block.log_totals) block.log_totals[q] = largest[v][at] + __builtin_logf(total[v][at]);
  }
}

// With as many lanes for each query as one vector has room for.
template <int Width = kLanes / 2>
void attend_few(const QueryBlock& block, int first_query, int count) {
  if constexpr (Width > 1) {
    if (count * Width > kLanes || block.head_size % (kRowMultiple * Width)) return attend_few<Width / 2>(block, first_query, count);
  }
  attend_lanes<1, Width>(block, first_query, count);
}

void attend(const QueryBlock& block) {
  constexpr int kVectors = kRegisters / 8;
  for (int done = 0; done < block.count; done += kVectors * kLanes) {
    const int count = smaller(kVectors * kLanes, block.count - done);
    (count <= kLanes ? attend_few<> : attend_lanes<kVectors, 1>)(block, block.first + done, count);
  }
}

}  // namespace
}  // namespace moejax
