// Causal attention, a stretch of keys at a time. A vector's lanes are keys for the scores, and columns for the results,
// and never queries. So a query's arithmetic is the same in decoding as in prefill.
#pragma once

#include "../loops.h"
#include "dense.h"
#include "float_product.h"
#include "rowwise.h"

namespace moejax {
namespace {

constexpr int kBlockKeys = 64, kBlockColumns = 64;  // of the cache, as floats in the first-level cache
constexpr int kHeadStride = kWidestHead + 16;       // not a power of two, which would crowd a few cache sets

// One key head's keys or values.
struct CacheRows {
  const char* at;
  Storage storage;
  int size;

  int element_bytes() const { return storage == Storage::kFloat32 ? 4 : 2; }
  const char* address(int64_t key, int column) const { return at + (key * size + column) * element_bytes(); }
};

// Some keys and some columns.
struct Patch {
  int first_key, keys, first_column, columns;
};

// Each of these two also fetches the same patch of `upcoming`.
template <Storage S>
void widen_rows(CacheRows cache, Patch patch, CacheRows upcoming, Grid<float> rows) {
  for (int k = 0; k < patch.keys; ++k) {
    prefetch(upcoming.address(patch.first_key + k, patch.first_column), patch.columns * kElementBytes<S>);
    const char* row = cache.address(patch.first_key + k, patch.first_column);
    for (int c = 0; c < patch.columns; c += kLanes) store(rows[k] + c, load_floats<S>(row, c, patch.columns - c));
  }
}

// Writes columns[column][key]. Two columns of bfloat16 are moved as one word.
template <Storage S>
void widen_columns(CacheRows cache, Patch patch, CacheRows upcoming, Grid<float> columns) {
  constexpr int kPerWord = 4 / kElementBytes<S>;
  for (int first = 0; first < patch.keys; first += kLanes) {
    for (int c = 0; c < patch.columns; c += kPerWord * kLanes) {
      const char* const from = cache.address(patch.first_key + first, patch.first_column + c);
      const int row_bytes = cache.size * kElementBytes<S>, words = (patch.columns - c) / kPerWord;
      Words square[kLanes];
      UNROLL for (int k = 0; k < kLanes; ++k) {
        prefetch(upcoming.at + (from - cache.at) + k * row_bytes, sizeof(Words));
        square[k] = first + k < patch.keys ? load_first<Words>(from + k * row_bytes, words) : Words{};
      }
      transpose(square);
      UNROLL for (int w = 0; w < kLanes; ++w) {
        if constexpr (kPerWord == 1) {
          store(columns[c + w] + first, square[w]);
        } else {
          store(columns[c + 2 * w] + first, square[w] << 16);
          store(columns[c + 2 * w + 1] + first, square[w] & 0xFFFF0000);
        }
      }
    }
  }
}

void widen(CacheRows cache, Patch patch, CacheRows upcoming, Grid<float> rows) {
  (cache.storage == Storage::kFloat32 ? widen_rows<Storage::kFloat32> : widen_rows<Storage::kBfloat16>)(cache, patch, upcoming, rows);
}

void widen_transposed(CacheRows cache, Patch patch, CacheRows upcoming, Grid<float> columns) {
  const auto widen = cache.storage == Storage::kFloat32 ? widen_columns<Storage::kFloat32> : widen_columns<Storage::kBfloat16>;
  widen(cache, patch, upcoming, columns);
}

template <typename Visit>
ALWAYS_INLINE void for_each_patch(int first_key, int end_key, int size, Visit visit) {
  for (int k = first_key; k < end_key; k += kBlockKeys) {
    for (int c = 0; c < size; c += kBlockColumns) visit(Patch{k, smaller(kBlockKeys, end_key - k), c, smaller(kBlockColumns, size - c)});
  }
}

// Sets scores[query][key] to the dot products with these keys, or with `onto` adds those.
ALWAYS_INLINE void multiply_by_keys(Left<float> queries, int count, CacheRows keys, int first_key, int end_key, CacheRows upcoming,
                                    Grid<float> scores, bool onto) {
  alignas(64) float patch_rows[kBlockKeys * kBlockColumns];
  for_each_patch(first_key, end_key, keys.size, [&](Patch patch) {
    const Grid<float> columns{patch_rows, kBlockKeys};
    widen_transposed(keys, patch, upcoming, columns);
    multiply_dense({queries.rows, queries.first + patch.first_column}, count, patch.columns, columns, patch.keys,
                   scores.from(0, patch.first_key), onto || patch.first_column > 0);
  });
}

void attend(const QueryBlock& block, int stretch, Attended* attended) {
  const int first_key = stretch * kStretchKeys;
  const auto within = [&](int position) { return larger(0, smaller(kStretchKeys, position - first_key)); };
  const auto begin_of = [&](int q) { return within(block.first_key_of(q)); };
  const auto end_of = [&](int q) { return within(block.position_of(q) + 1); };
  const auto of_stretch = [&](const void* cache, int size, int number) {
    const CacheRows whole{static_cast<const char*>(cache), block.storage, size};
    return CacheRows{whole.address(block.place_of(number), 0), block.storage, size};
  };
  const CacheRows keys = of_stretch(block.keys, block.key_size, stretch), values = of_stretch(block.values, block.value_size, stretch);
  const int begin = begin_of(0), end = end_of(block.count - 1);
  // In decoding, memory is the limit. The values arrive while the keys are in use, and the next keys during the values.
  const bool is_last = first_key + kStretchKeys > block.position_of(block.count - 1);
  const CacheRows upcoming =
      is_last ? values : of_stretch(block.has_latents() ? block.values : block.keys, block.value_size, stretch + 1);

  alignas(64) float query_rows[kBlockQueries * (kHeadStride + kWidestLatent)], score_rows[kBlockQueries][kStretchKeys + 16];
  const Grid<float> queries{query_rows, kHeadStride + (block.has_latents() ? kWidestLatent : 0)};
  const Grid<float> scores{score_rows[0], kStretchKeys + 16}, results{attended->sums, sizeof(Attended) / sizeof(float)};
  const RowList<kBlockQueries> query_list(queries, block.count), score_list(scores, block.count);
  for (int q = 0; q < block.count; ++q) {
    copy_padded(queries[q], block.queries + block.index_of(q) * block.head_size, block.head_size, block.scale);
  }

  if (block.has_latents()) {
    multiply_by_keys({query_list.rows}, block.count, values, begin, end, values, scores, false);
    multiply_by_keys({query_list.rows, block.value_size}, block.count, keys, begin, end, keys, scores, true);
  } else {
    multiply_by_keys({query_list.rows}, block.count, keys, begin, end, values, scores, false);
  }
  for (int q = 0; q < block.count; ++q) {
    float* const own = scores[q] + begin_of(q);
    attended[q].softmax = sum_odds(own, end_of(q) - begin_of(q), own);
    __builtin_memset(scores[q] + begin, 0, sizeof(float) * (begin_of(q) - begin));
    __builtin_memset(scores[q] + end_of(q), 0, sizeof(float) * (end - end_of(q)));
  }
  alignas(64) float patch_rows[kBlockKeys * kBlockColumns];
  for_each_patch(begin, end, values.size, [&](Patch patch) {
    const Grid<float> rows{patch_rows, kBlockColumns};
    widen(values, patch, upcoming, rows);
    multiply_dense({score_list.rows, patch.first_key}, block.count, patch.keys, rows, patch.columns,
                   results.from(0, patch.first_column), patch.first_key > begin);
  });
}

void score_keys(const IndexQueries& index, const void* keys, int count, float* scores, int64_t stride) {
  alignas(64) float by_head[kBlockQueries][kBlockKeys];
  const int rows = index.tokens * index.heads;
  const RowList<kBlockQueries> queries({const_cast<float*>(index.queries), index.size}, rows);
  const CacheRows all{static_cast<const char*>(keys), Storage::kFloat32, index.size};
  for (int first = 0; first < count; first += kBlockKeys) {
    const CacheRows some{all.address(first, 0), all.storage, all.size};
    const int width = smaller(kBlockKeys, count - first);
    multiply_by_keys({queries.rows}, rows, some, 0, width, some, {by_head[0], kBlockKeys}, false);
    for (int token = 0; token < index.tokens; ++token) {
      for (int k = 0; k < width; k += kLanes) {
        Floats total{};
        for (int head = 0; head < index.heads; ++head) {
          const Floats score = load<Floats>(by_head[token * index.heads + head] + k);
          total += score > 0 ? score : Floats{};  // which also leaves no NaN to be ranked
        }
        store_first(scores + token * stride + first + k, total, width - k);
      }
    }
  }
}

// A stretch of which the query sees nothing changes no bit.
void merge_attended(Attended& whole, const Attended& later, int size) {
  const float peak = larger(whole.softmax.peak, later.softmax.peak);
  const Floats keep = exponential(splat(whole.softmax.peak - peak)), share = exponential(splat(later.softmax.peak - peak));
  whole.softmax = {peak, (whole.softmax.total * keep + later.softmax.total * share)[0]};
  for (int c = 0; c < size; c += kLanes) store(whole.sums + c, load<Floats>(whole.sums + c) * keep + load<Floats>(later.sums + c) * share);
}

}  // namespace
}  // namespace moejax
