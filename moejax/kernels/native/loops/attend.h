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
ALWAYS_INLINE void for_each_patch(int keys, int size, Visit visit) {
  for (int k = 0; k < keys; k += kBlockKeys) {
    for (int c = 0; c < size; c += kBlockColumns) visit(Patch{k, smaller(kBlockKeys, keys - k), c, smaller(kBlockColumns, size - c)});
  }
}

void attend(const QueryBlock& block, int stretch, Attended* attended) {
  const int size = block.head_size, first_key = stretch * kStretchKeys;
  const auto visible_to = [&](int q) { return larger(0, smaller(kStretchKeys, block.position_of(q) + 1 - first_key)); };
  const auto of_stretch = [&](const void* cache, int number) {
    const CacheRows whole{static_cast<const char*>(cache), block.storage, size};
    return CacheRows{whole.address(block.place_of(number), 0), block.storage, size};
  };
  const CacheRows keys = of_stretch(block.keys, stretch), values = of_stretch(block.values, stretch);
  const int key_count = visible_to(block.count - 1);
  // In decoding, memory is the limit. The values arrive while the keys are in use, and the next keys during the values.
  const bool is_last = first_key + kStretchKeys > block.position_of(block.count - 1);
  const CacheRows next_keys = is_last ? values : of_stretch(block.keys, stretch + 1);

  alignas(64) float query_rows[kBlockQueries][kHeadStride], score_rows[kBlockQueries][kStretchKeys + 16];
  alignas(64) float patch_rows[kBlockKeys * kBlockColumns];
  const Grid<float> queries{query_rows[0], kHeadStride}, scores{score_rows[0], kStretchKeys + 16};
  const Grid<float> results{attended->sums, sizeof(Attended) / sizeof(float)};
  const RowList<kBlockQueries> query_list(queries, block.count), score_list(scores, block.count);
  for (int q = 0; q < block.count; ++q) copy_padded(queries[q], block.queries + block.index_of(q) * size, size, block.scale);

  for_each_patch(key_count, size, [&](Patch patch) {
    const Grid<float> columns{patch_rows, kBlockKeys};
    widen_transposed(keys, patch, values, columns);
    multiply_dense({query_list.rows, patch.first_column}, block.count, patch.columns, columns, patch.keys,
                   scores.from(0, patch.first_key), patch.first_column > 0);
  });
  for (int q = 0; q < block.count; ++q) {
    attended[q].softmax = sum_odds(scores[q], visible_to(q), scores[q]);
    __builtin_memset(scores[q] + visible_to(q), 0, sizeof(float) * (key_count - visible_to(q)));
  }
  for_each_patch(key_count, size, [&](Patch patch) {
    const Grid<float> rows{patch_rows, kBlockColumns};
    widen(values, patch, next_keys, rows);
    multiply_dense({score_list.rows, patch.first_key}, block.count, patch.keys, rows, patch.columns,
                   results.from(0, patch.first_column), patch.first_key > 0);
  });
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
