// Float8 weights times float32 activations. A group's products are summed in one chain and then scaled, in the same
// way for few tokens as for many.
#pragma once

#include "decode.h"

namespace moejax {
namespace {

// Unless the codes are unscaled, their unit is shared between the products and the scales, so that neither overflows.
template <int GroupSize, bool Unscaled>
struct Float8Span {
  static constexpr int kGroups = kSpan / GroupSize, kSteps = GroupSize / 4;
  static constexpr float kRootOfUnit = Unscaled ? 1 : kRootOfFloat8Unit;

  const Description& is;
  const SpanWords words;
  const Upcoming upcoming;
  alignas(64) Line scales[kGroups];

  Float8Span(const Matrices& matrices, int expert, int tile, int span, int tokens)
      : is(matrices.is), words(span_words(matrices, expert, tile, span)), upcoming(matrices, words, tokens) {
    for (int row = 0; row < kTileRows; row += kLanes) {
      Floats factors[1][kGroups];
      decode_factors(words.fields + row, is.scales, {}, factors);
      for (int group = 0; group < kGroups; ++group) store(scales[group] + row, factors[0][group] * kRootOfUnit);
    }
  }

  ALWAYS_INLINE Floats code(int step, int byte, int row) const {
    const Words four = load<Words>(words.codes + step * kTileRows + row);
    return Unscaled ? from_float8_exactly(four, byte) : from_float8(four, byte);
  }

  // One of so many equal parts of what lies ahead.
  ALWAYS_INLINE void fetch_ahead(int part, int parts) const {
    const int share = is.span_words * kTileRows / parts;
    upcoming.fetch(part * share, share);
  }

  ALWAYS_INLINE void add_scaled(float* sums, int group, int row, Floats dots) const {
    store(sums + row, load<Floats>(sums + row) + dots * load<Floats>(scales[group] + row));
  }

  // Storing the decoded weights would cost more than decoding them again. Groups take turns, to hide the chains' latency.
  void multiply_one(const float* activations, int width, float* sums) const {
    constexpr int kVectors = 2, kTogether = 4, kRowParts = kTileRows / (kVectors * kLanes);
    alignas(64) float x[kSpan];
    for (int c = 0; c < width; ++c) x[c] = activations[c] * kRootOfUnit;
    for (int c = width; c < kSpan; ++c) x[c] = 0;
    for (int row = 0, part = 0; row < kTileRows; row += kVectors * kLanes) {
      for (int first = 0; first < kGroups; first += kTogether) {
        Floats dots[kTogether][kVectors] = {};
        for (int s = 0; s < kSteps; ++s) {
          fetch_ahead(part++, kRowParts * kGroups / kTogether * kSteps);
          UNROLL for (int g = 0; g < kTogether; ++g) {
            const int step = (first + g) * kSteps + s;
            UNROLL for (int v = 0; v < kVectors; ++v) {
              UNROLL for (int b = 0; b < 4; ++b) dots[g][v] += code(step, b, row + v * kLanes) * x[4 * step + b];
            }
          }
        }
        UNROLL for (int g = 0; g < kTogether; ++g) {
          UNROLL for (int v = 0; v < kVectors; ++v) add_scaled(sums, first + g, row + v * kLanes, dots[g][v]);
        }
      }
    }
  }

  void multiply_many(const TokenBatch& batch, int first_column, int width, float* sums) const {
    for (int group = 0; group * GroupSize < width; ++group) {
      fetch_ahead(group, kGroups);
      alignas(64) Line columns[GroupSize];
      for (int s = 0; s < kSteps; ++s) {
        for (int row = 0; row < kTileRows; row += kLanes) {
          UNROLL for (int b = 0; b < 4; ++b) store(columns[4 * s + b] + row, code(group * kSteps + s, b, row) * kRootOfUnit);
        }
      }
      multiply_panels<smaller(kPanelVectors, kTileRows / kLanes)>(
          Left<float>{batch.rows, first_column + group * GroupSize}, batch.count, smaller(GroupSize, width - group * GroupSize),
          Grid<float>{columns[0], kTileRows}, kTileRows, [](int, int) { return Floats{}; },
          [&](int token, int row, Floats dots) { add_scaled(sums + token * kTileRows, group, row, dots); });
    }
  }
};

template <int GroupSize, bool Unscaled = false>
void multiply_float8(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  constexpr int kFewestTogether = 3;
  __builtin_memset(sums, 0, sizeof(Line) * batch.count);
  for (int first = 0; first < matrices.is.columns; first += kSpan) {
    const Float8Span<GroupSize, Unscaled> span(matrices, expert, tile, first / kSpan, batch.count);
    const int width = smaller(kSpan, matrices.is.columns - first);
    if (batch.count >= kFewestTogether) {
      span.multiply_many(batch, first, width, sums);
    } else {
      for (int token = 0; token < batch.count; ++token) span.multiply_one(batch.rows[token] + first, width, sums + token * kTileRows);
    }
  }
}

}  // namespace
}  // namespace moejax
