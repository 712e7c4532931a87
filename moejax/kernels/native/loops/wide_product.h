// Codes of up to 4 bits times many tokens, on AVX2.
//
// Sixteen registers hold a block's codes for only one vector of rows, which costs a broadcast for each product. Here
// the codes wait in memory, and the registers hold the sums of two vectors and four tokens. The arithmetic is the same.
#pragma once

#include "unpack.h"

namespace moejax {
namespace {

constexpr int kWideVectors = 2, kWideTokens = 4;

struct WideBlock {
  BlockBytes codes[kWideVectors];
  Floats scales[kWideVectors][kSpanBlocks], offsets[kWideVectors][kSpanBlocks];
};

template <int Tokens>
ALWAYS_INLINE void multiply_wide_block(const WideBlock& rows, int b, const ActivationBlock* blocks, float* sums) {
  asm volatile("" : : "r"(&rows) : "memory");  // or the compiler would keep a second copy of them
  Shorts dots[Tokens][kWideVectors];
  UNROLL for (int s = 0; s < kBlockSteps; ++s) {
    Words codes[kWideVectors];
    UNROLL for (int v = 0; v < kWideVectors; ++v) codes[v] = rows.codes[v][0][s];
    UNROLL for (int t = 0; t < Tokens; ++t) {
      const Ints four = Ints{} + load<int32_t>(blocks[t].codes + 4 * s);
      UNROLL for (int v = 0; v < kWideVectors; ++v) {
        const Shorts pairs = multiply_byte_pairs(codes[v], four);
        dots[t][v] = s ? dots[t][v] + pairs : pairs;
        asm volatile("" : "+x"(dots[t][v]));  // or it would reorder the sums, and run out of registers
      }
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) {
    const float block_sum = blocks[t].sum, block_scale = blocks[t].scale;
    UNROLL for (int v = 0; v < kWideVectors; ++v) {
      float* sum = sums + t * kTileRows + v * kLanes;
      const Floats total = load<Floats>(sum) + rows.offsets[v][b] * block_sum;
      store(sum, total + to_floats(add_short_pairs(dots[t][v])) * rows.scales[v][b] * block_scale);
    }
  }
}

// As `multiply_span`, for kWideVectors * kLanes rows.
template <typename Unpacker>
ALWAYS_INLINE void multiply_wide_span(const Matrices& matrices, SpanWords span, Unpacker unpack, Upcoming upcoming,
                                      const ActivationBlock* blocks, int tokens, float* sums) {
  const int share = matrices.is.span_words * kWideVectors * kLanes / kSpanBlocks;
  WideBlock rows;
  decode_scales(matrices.is, span.fields, rows.scales, rows.offsets);
  for (int b = 0; b < kSpanBlocks; ++b, blocks += tokens) {
    upcoming.fetch(b * share, share);
    UNROLL for (int v = 0; v < kWideVectors; ++v) unpack(matrices, span.from_row(v * kLanes), b, rows.codes[v]);
    int t = 0;
    for (; t + kWideTokens <= tokens; t += kWideTokens) multiply_wide_block<kWideTokens>(rows, b, blocks + t, sums + t * kTileRows);
    if (tokens & 2) multiply_wide_block<2>(rows, b, blocks + t, sums + t * kTileRows), t += 2;
    if (tokens & 1) multiply_wide_block<1>(rows, b, blocks + t, sums + t * kTileRows);
  }
}

}  // namespace
}  // namespace moejax
