// The gradients of a product: for its activations, and for its float weights.
#pragma once

#include "decode.h"

namespace moejax {
namespace {

constexpr int kSumStride = kSpan + 16;  // not a power of two, which would crowd a few cache sets
constexpr int kChunkRows = 256;         // of weights, decoded before any token goes through them

// A chunk's weights for one span, and what the tokens need to go through them.
struct alignas(64) TransposedScratch {
  float sums[kGradientTokens][kSumStride];
  union {
    float floats[kChunkRows][kSumStride];
    int32_t pairs[kChunkRows / 2][kSumStride];
  } weights;
  int32_t gradient_pairs[kGradientTokens][kChunkRows / 2 + 16];
  float row_scales[kChunkRows], token_scales[kGradientTokens];
};

// From columns[column][row], for `height` rows, to rows[row][column]. `vector_at(column, row)` reads the former.
template <typename T, typename Read>
ALWAYS_INLINE void store_transposed(Read vector_at, int height, int width, Grid<T> rows) {
  for (int row = 0; row < height; row += kLanes) {
    for (int column = 0; column < width; column += kLanes) {
      Words square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Words(vector_at(column + i, row));
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) store(rows[row + i] + column, square[i]);
    }
  }
}

struct Chunk {
  const Matrices& matrices;
  int expert, span, first_row, height, width;
};

template <Storage S>
void widen_chunk(const Chunk& chunk, Grid<float> rows) {
  const Description& is = chunk.matrices.is;
  for (int row = 0; row < chunk.height; ++row) {
    const int64_t start = (int64_t{chunk.expert} * is.rows + chunk.first_row + row) * is.columns + chunk.span * kSpan;
    for (int c = 0; c < chunk.width; c += kLanes) store(rows[row] + c, load_floats<S>(chunk.matrices.values, start + c, chunk.width - c));
  }
}

// Calls `use(row, columns)` for each tile of a packed chunk.
template <typename Use>
ALWAYS_INLINE void for_each_decoded_tile(const Chunk& chunk, Use use) {
  alignas(64) Line columns[kSpan];
  for (int row = 0; row < chunk.height; row += kTileRows) {
    const int tile = (chunk.first_row + row) / kTileRows;
    const uint32_t* const upcoming = span_words(chunk.matrices, chunk.expert, tile + 1, chunk.span).codes;
    decode_span(chunk.matrices, span_words(chunk.matrices, chunk.expert, tile, chunk.span), upcoming, columns);
    use(row, columns);
  }
}

void add_in_floats(const Chunk& chunk, const float* const* gradients, int tokens, TransposedScratch& scratch, bool onto) {
  const Grid<float> rows{scratch.weights.floats[0], kSumStride};
  switch (chunk.matrices.is.storage) {
    case Storage::kFloat32: widen_chunk<Storage::kFloat32>(chunk, rows); break;
    case Storage::kBfloat16: widen_chunk<Storage::kBfloat16>(chunk, rows); break;
    case Storage::kFloat16: widen_chunk<Storage::kFloat16>(chunk, rows); break;
    case Storage::kPacked:
      for_each_decoded_tile(chunk, [&](int row, const Line* columns) {
        store_transposed([&](int c, int r) { return load<Floats>(columns[c] + r); }, kTileRows, chunk.width, rows.from(row, 0));
      });
  }
  multiply_dense({gradients, chunk.first_row}, tokens, chunk.height, rows, chunk.width, {scratch.sums[0], kSumStride}, onto);
}

#ifdef MOEJAX_HAS_SHORT_PRODUCTS
// Packed weights go back as 16-bit integers, two in a word, which is twice as fast as float32. Each row of weights is
// scaled to fill its range, and its gradient takes that scale before it is rounded. So an error is small beside the
// largest term of its sum, however much the rows differ in size.
constexpr float kLargestWeight = 2047, kLargestGradient = 4095;  // whose product a chunk's rows cannot overflow
constexpr int kHalfTile = kTileRows / 2;                         // a row is paired with the one this much later

ALWAYS_INLINE Words paired(Floats low, Floats high) { return (Words(round_to_ints(low)) & 0xFFFF) | Words(round_to_ints(high)) << 16; }

void round_weights(const Chunk& chunk, TransposedScratch& scratch) {
  for_each_decoded_tile(chunk, [&](int first, const Line* columns) {
    alignas(64) Line inverses;
    for (int row = 0; row < kTileRows; row += kLanes) {
      Ints magnitudes{};
      for (int c = 0; c < chunk.width; ++c) magnitudes = larger(magnitudes, magnitude_bits(load<Floats>(columns[c] + row)));
      const Floats largest = Floats(magnitudes);
      store(scratch.row_scales + first + row, largest / kLargestWeight);
      store(inverses + row, largest > 1e-30f ? kLargestWeight / largest : Floats{});
    }
    const auto scaled = [&](int c, int row) { return load<Floats>(columns[c] + row) * load<Floats>(inverses + row); };
    store_transposed([&](int c, int row) { return paired(scaled(c, row), scaled(c, row + kHalfTile)); }, kHalfTile, chunk.width,
                     Grid<int32_t>{scratch.weights.pairs[first / 2], kSumStride});
  });
}

// Returns the scale.
float round_gradient(const float* gradient, int height, const float* row_scales, int32_t* pairs) {
  const int padded = (height + kTileRows - 1) / kTileRows * kTileRows;
  alignas(64) float scaled[kChunkRows];
  Ints magnitudes{};
  for (int row = 0; row < padded; row += kLanes) {
    const Floats values = row < height ? load_first<Floats>(gradient + row, height - row) * load<Floats>(row_scales + row) : Floats{};
    store(scaled + row, values);
    magnitudes = larger(magnitudes, magnitude_bits(values));
  }
  const float largest = largest_of(magnitudes), inverse = largest > 1e-34f ? kLargestGradient / largest : 0;
  for (int tile = 0; tile < padded; tile += kTileRows) {
    for (int row = tile; row < tile + kHalfTile; row += kLanes) {
      store(pairs + row - tile / 2, paired(load<Floats>(scaled + row) * inverse, load<Floats>(scaled + row + kHalfTile) * inverse));
    }
  }
  return largest / kLargestGradient;
}

void add_in_shorts(const Chunk& chunk, const float* const* gradients, int tokens, TransposedScratch& scratch, bool onto) {
  round_weights(chunk, scratch);
  const int32_t* pairs[kGradientTokens];
  for (int t = 0; t < tokens; ++t) {
    pairs[t] = scratch.gradient_pairs[t];
    scratch.token_scales[t] = round_gradient(gradients[t] + chunk.first_row, chunk.height, scratch.row_scales, scratch.gradient_pairs[t]);
  }
  const int depth = (chunk.height + kTileRows - 1) / kTileRows * kHalfTile;
  multiply_panels(
      Left<int32_t>{pairs}, tokens, depth, Grid<int32_t>{scratch.weights.pairs[0], kSumStride}, chunk.width,
      [](int, int) { return Ints{}; },
      [&](int token, int column, Ints dots) {
        float* const sums = scratch.sums[token] + column;
        store(sums, (onto ? load<Floats>(sums) : Floats{}) + to_floats(dots) * scratch.token_scales[token]);
      });
}
#else
constexpr auto add_in_shorts = add_in_floats;
#endif

void multiply_transposed(const GradientTerm* terms, int count, int expert, int span, int tokens, float* const* results, void* memory) {
  TransposedScratch& scratch = *static_cast<TransposedScratch*>(memory);
  const int width = smaller(kSpan, terms->matrices->is.columns - span * kSpan);
  for (const GradientTerm* term = terms; term < terms + count; ++term) {
    const Description& is = term->matrices->is;
    for (int first = 0; first < is.rows; first += kChunkRows) {
      const Chunk chunk{*term->matrices, expert, span, first, smaller(kChunkRows, is.rows - first), width};
      const auto add = is.storage == Storage::kPacked ? add_in_shorts : add_in_floats;
      add(chunk, term->gradients, tokens, scratch, term > terms || first > 0);
    }
  }
  for (int t = 0; t < tokens; ++t) __builtin_memcpy(results[t] + span * kSpan, scratch.sums[t], sizeof(float) * width);
}

void add_outer_products(const TokenBatch& left, int rows, const TokenBatch& right, int width, float* sums) {
  constexpr int kMostRows = 48;
  alignas(64) float strip[kBatchTokens][kStripColumns], columns[kBatchTokens][kMostRows];
  for (int t = 0; t < right.count; ++t) copy_padded(strip[t], right.rows[t], width);
  for (int first = 0; first < rows; first += kMostRows) {
    const int height = smaller(kMostRows, rows - first);
    for (int t = 0; t < left.count; ++t) copy_padded(columns[t], left.rows[t] + first, height);
    const RowList<kMostRows> list({columns[0], 1}, height);
    multiply_dense({list.rows, 0, kMostRows}, height, left.count, {strip[0], kStripColumns}, width,
                   {sums + int64_t{first} * kStripColumns, kStripColumns}, true);
  }
}

}  // namespace
}  // namespace moejax
