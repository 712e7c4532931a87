// Float weights, as the file stores them, times float32 activations.
#pragma once

#include "../loops.h"
#include "dense.h"

namespace moejax {
namespace {

template <Storage S>
constexpr int kElementBytes = S == Storage::kFloat32 ? 4 : 2;

// A `count` under a vector's worth is padded with zeros.
template <Storage S>
ALWAYS_INLINE Floats load_floats(const void* base, int64_t index, int count = kLanes) {
  const char* at = static_cast<const char*>(base) + index * kElementBytes<S>;
  if constexpr (S == Storage::kFloat32) return load_first<Floats>(at, count);
  if constexpr (S == Storage::kBfloat16) return from_bfloat16(load_first<Halves>(at, count));
  if constexpr (S == Storage::kFloat16) return from_float16(load_first<Halves>(at, count));
}

constexpr int kDotRows = 4;

template <Storage S, int Tokens>
ALWAYS_INLINE void dot_rows(const void* weights, const int64_t* starts, int columns, const float* const* x, float* sums) {
  Floats totals[Tokens][kDotRows] = {};
  const auto accumulate = [&](auto weight_at, auto activation_at) {
    Floats row[kDotRows];
    UNROLL for (int r = 0; r < kDotRows; ++r) row[r] = weight_at(starts[r]);
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const Floats activations = activation_at(x[t]);
      UNROLL for (int r = 0; r < kDotRows; ++r) totals[t][r] += row[r] * activations;
    }
  };
  int c = 0;
  for (; c + kLanes <= columns; c += kLanes) {
    accumulate(
        [&](int64_t start) {
          __builtin_prefetch(static_cast<const char*>(weights) + (start + c + kDotRows * columns) * kElementBytes<S>);
          return load_floats<S>(weights, start + c);
        },
        [&](const float* row) { return load<Floats>(row + c); });
  }
  if (c < columns) {
    accumulate([&](int64_t start) { return load_floats<S>(weights, start + c, columns - c); },
               [&](const float* row) { return load_first<Floats>(row + c, columns - c); });
  }
  UNROLL for (int t = 0; t < Tokens; ++t) {
    UNROLL for (int r = 0; r < kDotRows; ++r) sums[t * kTileRows + r] = reduce<float>(totals[t][r], kAdd);
  }
}

template <Storage S, int Tokens>
void dot_tile(const Matrices& matrices, int expert, int tile, const float* const* x, float* sums) {
  const Description& is = matrices.is;
  for (int first = 0; first < smaller(kTileRows, is.rows - tile * kTileRows); first += kDotRows) {
    int64_t starts[kDotRows];  // rows past the end repeat the last
    for (int r = 0; r < kDotRows; ++r) {
      starts[r] = (int64_t{expert} * is.rows + smaller(tile * kTileRows + first + r, is.rows - 1)) * is.columns;
    }
    dot_rows<S, Tokens>(matrices.values, starts, is.columns, x, sums + first);
  }
}

// Rows as short as an adapter's rank would spend all their time on sums across lanes, so here a lane is a row.
constexpr int kMostShortColumns = 32;

template <Storage S>
void multiply_short_rows(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  const Description& is = matrices.is;
  alignas(64) float columns[kMostShortColumns][kTileRows];
  for (int first = 0; first < kTileRows; first += kLanes) {
    for (int c = 0; c < is.columns; c += kLanes) {
      Words square[kLanes];
      UNROLL for (int r = 0; r < kLanes; ++r) {
        const int64_t row = int64_t{expert} * is.rows + smaller(tile * kTileRows + first + r, is.rows - 1);
        square[r] = Words(load_floats<S>(matrices.values, row * is.columns + c, is.columns - c));
      }
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) store(columns[c + i] + first, square[i]);
    }
  }
  multiply_dense({batch.rows}, batch.count, is.columns, {columns[0], kTileRows}, kTileRows, {sums, kTileRows}, false);
}

template <Storage S>
void multiply_floats(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  if (matrices.is.columns <= kMostShortColumns) return multiply_short_rows<S>(matrices, expert, tile, batch, sums);
  constexpr int kTokens = kRegisters / 8;
  int t = 0;
  for (; t + kTokens <= batch.count; t += kTokens) {
    dot_tile<S, kTokens>(matrices, expert, tile, batch.rows + t, sums + t * kTileRows);
  }
  for (; t < batch.count; ++t) dot_tile<S, 1>(matrices, expert, tile, batch.rows + t, sums + t * kTileRows);
}

}  // namespace
}  // namespace moejax
