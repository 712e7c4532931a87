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

void round_block(const float* x, ActivationBlock& block) {
  constexpr int kVectors = kBlock / kLanes;
  Ints magnitudes{};
  UNROLL for (int v = 0; v < kVectors; ++v) magnitudes = larger(magnitudes, magnitude_bits(load<Floats>(x + v * kLanes)));
  const float largest = largest_of(magnitudes), inverse = largest > 1e-30f ? 127 / largest : 0;
  Words sums[2] = {};  // unsigned, since a NaN's code may be any number
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Ints codes = round_to_ints(load<Floats>(x + v * kLanes) * inverse);
    store(block.codes + v * kLanes, narrow(codes));
    sums[2 * v / kVectors] += Words(codes);
  }
  block.scale = largest / 127;
  for (int half = 0; half < 2; ++half) block.half_sums[half] = block.scale * int32_t(reduce<uint32_t>(sums[half], kAdd));
  block.sum = block.half_sums[0] + block.half_sums[1];
}

void round_activations(const TokenBatch& batch, int columns) {
  const int blocks = (columns + kSpan - 1) / kSpan * kSpanBlocks;
  for (int token = 0; token < batch.count; ++token) {
    for (int b = 0; b < blocks; ++b) {
      ActivationBlock& block = batch.blocks[int64_t{b} * batch.count + token];
      if (b * kBlock < columns) {
        if (token + 1 < batch.count) prefetch(batch.rows[token + 1] + b * kBlock, sizeof(float) * kBlock);
        round_block(batch.rows[token] + b * kBlock, block);
      } else {
        block = {};
      }
    }
  }
}

// One span of kRowVectors * kLanes rows, whose bytes are under 2^Bits. They are unpacked once for all the tokens.
template <int Bits, int GroupSize, typename Unpacker>
ALWAYS_INLINE void multiply_span(const Matrices& matrices, SpanWords span, Unpacker unpack, const uint32_t* upcoming,
                                 const ActivationBlock* block, int tokens, float* sums) {
  constexpr int kGroups = kSpan / GroupSize, kParts = kBlock / GroupSize, kSteps = GroupSize / 4;
  const int share = matrices.is.span_words * kRowVectors * kLanes / kSpanBlocks;
  Floats scales[kRowVectors][kGroups], offsets[kRowVectors][kGroups];
  for (int v = 0; v < kRowVectors; ++v) decode_scales<kGroups>(matrices.is, span.fields + v * kLanes, scales[v], offsets[v]);
  for (int b = 0; b < kSpanBlocks; ++b) {
    prefetch(upcoming + b * share, 4 * share);
    BlockBytes codes;
    unpack(matrices, span, b, codes);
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
template <int Bits, int GroupSize, Unpack Inlined>
void multiply_packed(const Matrices& matrices, int expert, int tile, const TokenBatch& batch, float* sums) {
  const Description& is = matrices.is;
  const Unpack unpack = Inlined ? Inlined : choose_unpack(is);
  const int spans = (is.columns + kSpan - 1) / kSpan;
  SpanWords span = span_words(matrices, expert, tile, 0);
  const uint32_t* const end = span_words(matrices, expert + 1, 0, 0).codes;
  const uint32_t* const next = span_words(matrices, expert + 1 + batch.experts_skipped, 0, 0).codes;
  __builtin_memset(sums, 0, sizeof(float) * batch.count * kTileRows);
  for (int s = 0; s < spans; ++s) {
    const ActivationBlock* blocks = batch.blocks + int64_t{s} * kSpanBlocks * batch.count;
    const uint32_t* const ahead = span.codes + kTileRows * is.span_words + kPrefetchBytes / 4;
    const auto upcoming = [&](int row) { return (ahead < end ? ahead : next + (ahead - end)) + row * is.span_words; };
    int row = 0;
#ifdef MOEJAX_HAS_WIDE_PRODUCT
    if (Bits <= 4 && GroupSize == kBlock && batch.count >= kFewestWideTokens) {
      for (; row < kTileRows; row += kWideVectors * kLanes) {
        multiply_wide_span(matrices, span.from_row(row), unpack, upcoming(row), blocks, batch.count, sums + row);
      }
    }
#endif
    for (; row < kTileRows; row += kRowVectors * kLanes) {
      multiply_span<Bits, GroupSize>(matrices, span.from_row(row), unpack, upcoming(row), blocks, batch.count, sums + row);
    }
    span = span.from_row(is.span_words * kTileRows);
  }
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
