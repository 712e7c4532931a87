// Products in float32 over weights decoded a span at a time: for float8 codes, and for gradients.
#pragma once

#include "float_product.h"
#include "unpack.h"

namespace moejax {
namespace {

using Line = float[kTileRows];

template <int Lines, typename Scalar>
ALWAYS_INLINE void add_to_lines(Line* sums, int first, int depth, Scalar scalar, const Line* lines) {
  for (int lane = 0; lane < kTileRows; lane += 2 * kLanes) {
    Floats totals[Lines][2];
    UNROLL for (int i = 0; i < 2 * Lines; ++i) totals[i / 2][i % 2] = load<Floats>(sums[first + i / 2] + lane + i % 2 * kLanes);
    for (int k = 0; k < depth; ++k) {
      const Floats line[2] = {load<Floats>(lines[k] + lane), load<Floats>(lines[k] + lane + kLanes)};
      UNROLL for (int i = 0; i < 2 * Lines; ++i) totals[i / 2][i % 2] += scalar(first + i / 2, k) * line[i % 2];
    }
    UNROLL for (int i = 0; i < 2 * Lines; ++i) store(sums[first + i / 2] + lane + i % 2 * kLanes, totals[i / 2][i % 2]);
  }
}

// sums[m] += scalar(m, k) * lines[k], over m < count and k < depth.
template <typename Scalar>
ALWAYS_INLINE void add_products(Line* sums, int count, int depth, Scalar scalar, const Line* lines) {
  constexpr int kLines = kRegisters / 4;
  int m = 0;
  for (; m + kLines <= count; m += kLines) add_to_lines<kLines>(sums, m, depth, scalar, lines);
  for (; m < count; ++m) add_to_lines<1>(sums, m, depth, scalar, lines);
}

// Byte b of each word, over kFloat8Unit. Its subnormals may be flushed, but those are under 1/28,000 of the largest value.
constexpr float kRootOfFloat8Unit = 0x1p60f, kFloat8Unit = kRootOfFloat8Unit * kRootOfFloat8Unit;
ALWAYS_INLINE Floats from_float8(Words four, int b) {
  const Words halves = Words(Shorts(b % 2 ? four : four << 8) >> 4);
  return Floats((b / 2 ? halves : halves << 16) & 0x87F00000);
}

// Without a scale to spread them over E4M3's range, many of a model's weights are subnormal, and need the slower way.
// Such a format's scale is the integer 1.
bool is_unscaled_float8(const Description& is) { return is.coding == Coding::kFloat8 && is.scales.number == Number::kInteger; }

ALWAYS_INLINE Floats from_float8_exactly(Words four, int b) {
  const Words byte = four >> 8 * b;
  return Floats(Words(from_unsigned_float8(byte)) | (byte << 24 & 0x80000000));
}

template <int GroupSize, bool Unscaled = false>
void decode_packed(const Matrices& matrices, SpanWords span, Line* columns) {
  const Unpack unpack = choose_unpack(matrices.is);
  const bool float8 = matrices.is.coding == Coding::kFloat8;
  for (int row = 0; row < kTileRows; row += kRowVectors * kLanes) {
    Floats scales[kRowVectors][kSpan / GroupSize], offsets[kRowVectors][kSpan / GroupSize];
    for (int v = 0; v < kRowVectors; ++v) {
      decode_scales<kSpan / GroupSize>(matrices.is, span.fields + row + v * kLanes, scales[v], offsets[v]);
    }
    for (int block = 0; block < kSpanBlocks; ++block) {
      const int share = matrices.is.span_words * kRowVectors * kLanes / kSpanBlocks;
      prefetch(span.codes + (kTileRows + row) * matrices.is.span_words + block * share, 4 * share);
      BlockBytes bytes;
      unpack(matrices, span.from_row(row), block, bytes);
      for (int v = 0; v < kRowVectors; ++v) {
        for (int s = 0; s < kBlockSteps; ++s) {
          const int column = block * kBlock + 4 * s, group = column / GroupSize;
          UNROLL for (int b = 0; b < 4; ++b) {
            const Floats value = Unscaled ? from_float8_exactly(bytes[v][s], b)
                                 : float8 ? from_float8(bytes[v][s], b) * kFloat8Unit
                                          : to_floats(Ints(bytes[v][s] >> 8 * b & 0xFF));
            store(columns[column + b] + row + v * kLanes, value * scales[v][group] + offsets[v][group]);
          }
        }
      }
    }
  }
}

template <Storage S>
void decode_floats(const Matrices& matrices, int expert, int tile, int span, Line* columns) {
  const Description& is = matrices.is;
  const int width = smaller(kSpan, is.columns - span * kSpan);
  for (int row = 0; row < smaller(kTileRows, is.rows - tile * kTileRows); ++row) {
    const int64_t start = (int64_t{expert} * is.rows + tile * kTileRows + row) * is.columns + span * kSpan;
    for (int c = 0; c < width; c += kLanes) {
      const Floats values = c + kLanes <= width ? load_floats<S>(matrices.values, start + c)
                                                : load_last_floats<S>(matrices.values, start + c, width - c);
      UNROLL for (int lane = 0; lane < kLanes; ++lane) columns[c + lane][row] = values[lane];
    }
  }
}

// Writes columns[column of the span][row of the tile].
void decode_span(const Matrices& matrices, int expert, int tile, int span, Line* columns) {
  switch (matrices.is.storage) {
    case Storage::kFloat32: return decode_floats<Storage::kFloat32>(matrices, expert, tile, span, columns);
    case Storage::kBfloat16: return decode_floats<Storage::kBfloat16>(matrices, expert, tile, span, columns);
    case Storage::kFloat16: return decode_floats<Storage::kFloat16>(matrices, expert, tile, span, columns);
    case Storage::kPacked: break;
  }
  const auto decode = is_unscaled_float8(matrices.is) ? decode_packed<32, true>
                      : matrices.is.group_size == 16  ? decode_packed<16>
                                                      : decode_packed<32>;
  decode(matrices, span_words(matrices, expert, tile, span), columns);
}

void multiply_decoded(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  alignas(64) Line columns[kSpan];
  __builtin_memset(sums, 0, sizeof(Line) * batch.count);
  for (int first = 0; first < matrices.is.columns; first += kSpan) {
    decode_span(matrices, expert, tile, first / kSpan, columns);
    add_products(reinterpret_cast<Line*>(sums), batch.count, smaller(kSpan, matrices.is.columns - first),
                 [&](int token, int c) { return batch.rows[token][first + c]; }, columns);
  }
}

// For so few tokens that storing the decoded weights would cost more than decoding them again.
// The unit is shared between activations and scales, so that neither overflows.
template <int GroupSize, bool Unscaled = false>
void multiply_float8(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  constexpr int kMostTokens = 3, kVectors = 2, kGroups = kSpan / GroupSize;
  constexpr float kRootOfUnit = Unscaled ? 1 : kRootOfFloat8Unit;
  if (batch.count > kMostTokens) return multiply_decoded(matrices, expert, tile, batch, sums);
  const Description& is = matrices.is;
  __builtin_memset(sums, 0, sizeof(Line) * batch.count);
  for (int first = 0; first < is.columns; first += kSpan) {
    const SpanWords span = span_words(matrices, expert, tile, first / kSpan);
    const int width = smaller(kSpan, is.columns - first), share = is.span_words * kVectors * kLanes / kGroups;
    for (int token = 0; token < batch.count; ++token) {
      alignas(64) float x[kSpan];
      for (int c = 0; c < width; ++c) x[c] = batch.rows[token][first + c] * kRootOfUnit;
      for (int c = width; c < kSpan; ++c) x[c] = 0;
      for (int row = 0; row < kTileRows; row += kVectors * kLanes) {
        Floats scales[kVectors][kGroups], totals[kVectors] = {};
        for (int v = 0; v < kVectors; ++v) decode_factors<kGroups>(span.fields + row + v * kLanes, is.scales, {}, scales[v]);
        for (int group = 0; group < kGroups; ++group) {
          prefetch(span.codes + (kTileRows + row) * is.span_words + kPrefetchBytes / 4 + group * share, 4 * share);
          Floats dots[kVectors][4] = {};
          UNROLL for (int s = 0; s < GroupSize / 4; ++s) {
            const int step = group * GroupSize / 4 + s;
            UNROLL for (int v = 0; v < kVectors; ++v) {
              const Words four = load<Words>(span.codes + step * kTileRows + row + v * kLanes);
              UNROLL for (int b = 0; b < 4; ++b) {
                dots[v][b] += (Unscaled ? from_float8_exactly(four, b) : from_float8(four, b)) * x[4 * step + b];
              }
            }
          }
          UNROLL for (int v = 0; v < kVectors; ++v) {
            totals[v] += (dots[v][0] + dots[v][1] + (dots[v][2] + dots[v][3])) * (scales[v][group] * kRootOfUnit);
          }
        }
        float* sum = sums + token * kTileRows + row;
        UNROLL for (int v = 0; v < kVectors; ++v) store(sum + v * kLanes, load<Floats>(sum + v * kLanes) + totals[v]);
      }
    }
  }
}

// Here the lanes are tokens, which spares transposing the weights.
void multiply_transposed(const Matrices& matrices, int expert, int span, const TokenBatch& batch, float* const* results) {
  const Description& is = matrices.is;
  const int width = smaller(kSpan, is.columns - span * kSpan);
  alignas(64) Line columns[kSpan], sums[kBatchTokens / kTileRows][kSpan] = {}, gradients[kTileRows] = {};
  for (int first_row = 0; first_row < is.rows; first_row += kTileRows) {
    decode_span(matrices, expert, first_row / kTileRows, span, columns);
    const int height = smaller(kTileRows, is.rows - first_row);
    for (int first = 0; first < batch.count; first += kTileRows) {
      for (int t = 0; t < smaller(kTileRows, batch.count - first); ++t) {
        for (int r = 0; r < height; ++r) gradients[r][t] = batch.rows[first + t][first_row + r];
      }
      add_products(sums[first / kTileRows], width, height, [&](int c, int r) { return columns[c][r]; }, gradients);
    }
  }
  for (int t = 0; t < batch.count; ++t) {
    for (int c = 0; c < width; ++c) results[t][span * kSpan + c] = sums[t / kTileRows][c][t % kTileRows];
  }
}

void add_outer_products(const TokenBatch& gradients, int rows, const TokenBatch& inputs, int width, float* sums) {
  alignas(64) Line lines[kBatchTokens] = {};
  for (int t = 0; t < inputs.count; ++t) __builtin_memcpy(lines[t], inputs.rows[t], sizeof(float) * width);
  add_products(reinterpret_cast<Line*>(sums), rows, inputs.count, [&](int r, int t) { return gradients.rows[t][r]; }, lines);
}

}  // namespace
}  // namespace moejax
