// A tile of packed weights times 8-bit activations. Each vector lane is one row of the tile.
#pragma once

#include "unpack.h"

#if defined(__AVX2__) && !defined(__AVX512BW__)
#define MOEJAX_HAS_WIDE_PRODUCT
#include "wide_product.h"
#endif

namespace moejax {
namespace {

constexpr int kFewestWideTokens = 4;

// Up to kLanes blocks of one token, which go `stride` apart. Their scales and sums are worked out side by side.
ALWAYS_INLINE void round_blocks(const float* x, int count, ActivationBlock* blocks, int stride) {
  constexpr int kVectors = kBlock / kLanes;
  const auto vector_of = [&](int b, int v) { return b < count ? load<Floats>(x + b * kBlock + v * kLanes) : Floats{}; };
  Words by_block[kLanes] = {};
  UNROLL for (int b = 0; b < kLanes; ++b) {
    UNROLL for (int v = 0; v < kVectors; ++v) by_block[b] = larger(by_block[b], Words(magnitude_bits(vector_of(b, v))));
  }
  const Floats largest = Floats(reduce_each(by_block, kLarger));
  const Floats inverses = largest > 1e-30f ? 127 / largest : Floats{}, scales = largest / 127;

  // The second half of a block is summed in the upper 16 bits. Unsigned, since a NaN's code may be any number.
  UNROLL for (int b = 0; b < kLanes; ++b) {
    by_block[b] = Words{};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints codes = round_to_ints(vector_of(b, v) * inverses[b]);
      if (b < count) store(blocks[b * stride].codes + v * kLanes, narrow(codes));
      by_block[b] += Words(codes) << 16 * (2 * v / kVectors);
    }
  }
  const Words both = reduce_each(by_block, kAdd);
  const Ints first = Ints(both << 16) >> 16, second = Ints(both - Words(first)) >> 16;
  const Floats sums = scales * to_floats(first + second), halves[] = {scales * to_floats(first), scales * to_floats(second)};
  for (int b = 0; b < count; ++b) {
    ActivationBlock& block = blocks[b * stride];
    block.scale = scales[b], block.sum = sums[b], block.half_sums[0] = halves[0][b], block.half_sums[1] = halves[1][b];
  }
}

void round_activations(const TokenBatch& batch, int columns) {
  const int blocks = columns / kBlock, padded = (columns + kSpan - 1) / kSpan * kSpanBlocks;
  for (int token = 0; token < batch.count; ++token) {
    const auto round = [&](int first, int count) {
      if (token + 1 < batch.count) prefetch(batch.rows[token + 1] + first * kBlock, sizeof(float) * kBlock * count);
      round_blocks(batch.rows[token] + first * kBlock, count, batch.blocks + int64_t{first} * batch.count + token, batch.count);
    };
    int b = 0;
    for (; b + kLanes <= blocks; b += kLanes) round(b, kLanes);
    if (b < blocks) round(b, blocks - b);
    for (b = blocks; b < padded; ++b) batch.blocks[int64_t{b} * batch.count + token] = {};
  }
}

// One span of kRowVectors * kLanes rows, whose bytes are under 2^Bits. They are unpacked once for all the tokens.
template <int Bits, int GroupSize, Unpack Inlined>
ALWAYS_INLINE void multiply_span(const Matrices& matrices, SpanWords span, UnpackSpan unpack, Upcoming upcoming,
                                 const ActivationBlock* block, int tokens, float* sums) {
  constexpr int kGroups = kSpan / GroupSize, kParts = kBlock / GroupSize, kSteps = GroupSize / 4;
  const int share = matrices.is.span_words * kRowVectors * kLanes / kSpanBlocks;
  Floats scales[kRowVectors][kGroups], offsets[kRowVectors][kGroups];
  decode_scales(matrices.is, span.fields, scales, offsets);
  SpanBytes unpacked;
  if constexpr (!Inlined) unpack(matrices, span, unpacked);
  for (int b = 0; b < kSpanBlocks; ++b) {
    upcoming.fetch(b * share, share);
    BlockBytes own;
    if constexpr (Inlined != nullptr) Inlined(matrices, span, b, own);
    const BlockBytes& codes = Inlined ? own : unpacked[b];
    for (int token = 0; token < tokens; ++token, ++block) {
      float* sum = sums + token * kTileRows;
      Floats totals[kRowVectors];
      UNROLL for (int v = 0; v < kRowVectors; ++v) {
        Floats product, total = load<Floats>(sum + v * kLanes);
        UNROLL for (int part = 0; part < kParts; ++part) {
          const Floats dot = to_floats(dot_bytes<Bits, kSteps>(codes[v] + part * kSteps, block->codes + part * GroupSize));
          const Floats scaled = dot * scales[v][b * kParts + part];
          product = part ? product + scaled : scaled;
          total += offsets[v][b * kParts + part] * (kParts == 1 ? block->sum : block->half_sums[part]);
        }
        totals[v] = total + product * block->scale;
      }
      UNROLL for (int v = 0; v < kRowVectors; ++v) store(sum + v * kLanes, totals[v]);
    }
  }
}

// Light unpacking is compiled into the loop. Without `Inlined`, it is chosen at run time and called.
// For `OneToken`, as in decoding, the same arithmetic is compiled with its sums in registers.
template <int Bits, int GroupSize, Unpack Inlined, bool OneToken>
void multiply_tokens(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* results) {
  const Description& is = matrices.is;
  const int tokens = OneToken ? 1 : batch.count;
  alignas(64) float own_sums[kTileRows];
  float* const sums = OneToken ? own_sums : results;
  const UnpackSpan unpack = Inlined ? nullptr : choose_unpack(is);
  const int spans = (is.columns + kSpan - 1) / kSpan;
  SpanWords span = span_words(matrices, expert, tile, 0);
  const uint32_t* const end = span_words(matrices, expert + 1, 0, 0).codes;
  const uint32_t* const next = span_words(matrices, expert + 1 + batch.experts_skipped, 0, 0).codes;
  __builtin_memset(sums, 0, sizeof(float) * tokens * kTileRows);
  for (int s = 0; s < spans; ++s) {
    const ActivationBlock* blocks = batch.blocks + int64_t{s} * kSpanBlocks * tokens;
    const auto upcoming = [&](int row) {
      Upcoming ahead(matrices, span, tokens);
      ahead.words += (ahead.words < end ? 0 : next - end) + row * is.span_words;
      return ahead;
    };
    int row = 0;
#ifdef MOEJAX_HAS_WIDE_PRODUCT
    if (Inlined && Bits <= 4 && GroupSize == kBlock && tokens >= kFewestWideTokens) {
      for (; row < kTileRows; row += kWideVectors * kLanes) {
        multiply_wide_span(matrices, span.from_row(row), Inlined, upcoming(row), blocks, tokens, sums + row);
      }
    }
#endif
    for (; row < kTileRows; row += kRowVectors * kLanes) {
      multiply_span<Bits, GroupSize, Inlined>(matrices, span.from_row(row), unpack, upcoming(row), blocks, tokens, sums + row);
    }
    span = span.from_row(is.span_words * kTileRows);
  }
  if (OneToken) __builtin_memcpy(results, own_sums, sizeof own_sums);
}

template <int Bits, int GroupSize, Unpack Inlined>
void multiply_packed(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  const auto multiply = batch.count == 1 ? multiply_tokens<Bits, GroupSize, Inlined, true> : multiply_tokens<Bits, GroupSize, Inlined, false>;
  multiply(matrices, expert, tile, batch, sums);
}

// The innermost step of that product and nothing else, to measure the limit on its speed.
int64_t spin_dot_products(int rounds) {
  constexpr int kChains = kRegisters / 4;
  int8_t activations[kChains][kBlock] = {};
  Words codes[kBlockSteps] = {};
  Ints total{};
  for (int round = 0; round < rounds; ++round) {
    asm volatile("" : : "r"(activations), "r"(codes) : "memory");
    UNROLL for (int chain = 0; chain < kChains; ++chain) total += dot_bytes<4, kBlockSteps>(codes, activations[chain]);
  }
  return int64_t{rounds} * kChains * kBlock * kLanes * 2 + reduce<int32_t>(total, kAdd);
}

}  // namespace
}  // namespace moejax
