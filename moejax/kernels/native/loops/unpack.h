// From a tile's words to a byte for each weight and a float for each scale. Each vector lane is one row.
#pragma once

#include "../loops.h"
#include "vector.h"

namespace moejax {
namespace {

constexpr int kRowVectors = kRegisters / 16;  // a block's codes take 8 registers for each
constexpr int kSpanBlocks = kSpan / kBlock;
constexpr int kBlockSteps = kBlock / 4;
constexpr uint32_t kEveryByte = 0x01010101;

// Some rows of one span of one tile.
struct SpanWords {
  const uint32_t *codes, *fields;

  SpanWords from_row(int row) const { return {codes + row, fields + row}; }
};

SpanWords span_words(const Matrices& matrices, int expert, int tile, int span) {
  const Description& is = matrices.is;
  const int64_t tiles = (is.rows + kTileRows - 1) / kTileRows, spans = (is.columns + kSpan - 1) / kSpan;
  const int64_t before = ((expert * tiles + tile) * spans + span) * kTileRows;
  const uint32_t* codes = static_cast<const uint32_t*>(matrices.values) + before * is.span_words;
  return {codes, codes + is.code_bits * kSpanBlocks * kTileRows};
}

// The weights that are fetched while a span is multiplied. They lie past the next span, whose scales are its last words
// and the first to be read.
struct Upcoming {
  const uint32_t* words;
  bool streamed;

  ALWAYS_INLINE Upcoming(const Matrices& matrices, SpanWords span, int tokens)
      : streamed(streams_through_first_level() && tokens < kBatchTokens / 2) {  // so no other batch has this expert
    words = span.codes + kTileRows * matrices.is.span_words + (streamed ? 512 : 1536);
  }

  ALWAYS_INLINE void fetch(int first, int count) const {
    streamed ? prefetch<kFirstLevelOnly>(words + first, 4 * count) : prefetch(words + first, 4 * count);
  }
};

ALWAYS_INLINE Words field_bits(const uint32_t* words, const Field& field, unsigned index) {
  const unsigned bit = field.first + index * field.stride;
  return load<Words>(words + bit / 32 * kTileRows) >> bit % 32;
}

// Seven bits of E4M3. A subnormal is worked out from the normal with its bits, since XLA's threads would flush it.
ALWAYS_INLINE Floats from_unsigned_float8(Words bits) {
  const Floats normal = Floats((bits << 20 & 0x7F << 20) + (120u << 23));
  return smaller(normal, 2 * normal - 0x1p-6f);
}

// Calls `use` with a number from the list as a compile-time constant.
template <int N>
struct Constant {
  static constexpr int value = N;
};

template <int First, int... Rest, typename Use>
auto with_constant(int value, Use use) {
  if (value == First) return use(Constant<First>{});
  if constexpr (sizeof...(Rest) > 0) return with_constant<Rest...>(value, use);
  __builtin_trap();
}

// Calls `use(group, bits)` for a field that starts a word and has a value for each group. Other bits lie above them.
template <int Groups, int Stride, typename Use>
ALWAYS_INLINE void for_each_group(const uint32_t* words, const Field& field, Use use) {
  const uint32_t* const first = words + field.first / 32 * kTileRows;
  UNROLL for (int group = 0, bit = 0; group < Groups; ++group, bit += Stride) {
    use(group, load<Words>(first + bit / 32 * kTileRows) >> bit % 32);
  }
}

// A field of floats, for every group of a span. If it has integer multipliers, it is one float for them all.
template <int Stride, int Vectors, int Groups, typename Read>
ALWAYS_INLINE void spread_factors(const uint32_t* words, const Field floats, const Field multipliers, Floats (&factors)[Vectors][Groups],
                                  Read read) {
  if (floats.values == Groups) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      for_each_group<Groups, Stride>(words + v * kLanes, floats, [&](int group, Words bits) { factors[v][group] = read(bits) * floats.step; });
    }
  } else if (multipliers.values == 0) {
    const unsigned sharing = Groups >> __builtin_ctz(floats.values);
    for (int v = 0; v < Vectors; ++v) {
      for (unsigned f = 0, group = 0; group < Groups; ++f) {
        const Floats value = read(field_bits(words + v * kLanes, floats, f)) * floats.step;
        for (const unsigned end = group + sharing; group < end; ++group) factors[v][group] = value;
      }
    }
  } else {
    with_constant<4, 8>(multipliers.stride, [&](auto stride) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats value = read(field_bits(words + v * kLanes, floats, 0)) * floats.step;
        const Floats unit = value * multipliers.step, zero = value * float(-multipliers.zero_point);
        for_each_group<Groups, stride.value>(words + v * kLanes, multipliers, [&](int group, Words bits) {
          factors[v][group] = to_floats(Ints(bits & ((1u << stride.value) - 1))) * unit + zero;
        });
      }
    });
  }
}

// Decodes a span's scales or offsets, for `Vectors` vectors of rows.
template <int Vectors, int Groups>
void decode_factors(const uint32_t* words, const Field& floats, const Field& multipliers, Floats (&factors)[Vectors][Groups]) {
  const auto with = [&](auto width, auto read) { spread_factors<width.value>(words, floats, multipliers, factors, read); };
  switch (floats.number) {
    case Number::kInteger: return with(Constant<8>{}, [](Words bits) { return to_floats(Ints(bits & 0xFF)); });
    case Number::kFloat16:
      return with(Constant<16>{}, [](Words bits) { return from_float16(__builtin_convertvector(bits, Halves)); });
    case Number::kBfloat16: return with(Constant<16>{}, [](Words bits) { return Floats(bits << 16); });
    case Number::kFloat32: return with(Constant<32>{}, [](Words bits) { return Floats(bits); });
    case Number::kE8M0: return with(Constant<8>{}, [](Words bits) { return Floats((bits & 0xFF) << 23); });
    case Number::kUnsignedE4M3:  // ggml reads its NaN as zero
      return with(Constant<8>{}, [](Words bits) { return (bits & 0xFF) == 0x7F ? Floats{} : from_unsigned_float8(bits); });
    default: __builtin_trap();
  }
}

// weight = scales[vector][group] * byte + offsets[vector][group]
template <int Vectors, int Groups>
ALWAYS_INLINE void decode_scales(const Description& is, const uint32_t* words, Floats (&scales)[Vectors][Groups],
                                 Floats (&offsets)[Vectors][Groups]) {
  decode_factors(words, is.scales, is.sub_scales, scales);
  if (is.offsets.values) return decode_factors(words, is.offsets, is.sub_offsets, offsets);
  if (is.zero_points.values) decode_factors(words, is.zero_points, {}, offsets);
  const Floats shared = splat(-is.zero_point);
  UNROLL for (int v = 0; v < Vectors; ++v) {
    UNROLL for (int g = 0; g < Groups; ++g) offsets[v][g] = scales[v][g] * (is.zero_points.values ? -offsets[v][g] : shared);
  }
}

// Four weights of each row, one in each byte, from a plane of Width bits. They are moved to bit Lowest.
template <int Width, int Lowest = 0>
ALWAYS_INLINE Words plane_step(const uint32_t* plane, int block, int step) {
  constexpr int kSlots = 8 / Width;
  const Words words = load<Words>(plane + (block * Width + step / kSlots) * kTileRows);
  const int shift = step % kSlots * Width - Lowest;
  return (shift < 0 ? words << -shift : words >> shift) & kEveryByte * ((1u << Width) - 1) << Lowest;
}

// Every coding unpacks a block of 32 weights, for kRowVectors * kLanes rows, to unsigned bytes.
using BlockBytes = Words[kRowVectors][kBlockSteps];
using Unpack = void (*)(const Matrices&, SpanWords, int block, BlockBytes&);

template <typename Step>
ALWAYS_INLINE void for_each_step(SpanWords span, BlockBytes& bytes, Step step) {
  UNROLL for (int v = 0; v < kRowVectors; ++v) {
    UNROLL for (int s = 0; s < kBlockSteps; ++s) bytes[v][s] = step(span.from_row(v * kLanes), s);
  }
}

template <int Bits>
ALWAYS_INLINE void unpack_linear(const Matrices&, SpanWords span, int block, BlockBytes& bytes) {
  constexpr int kLow = Bits >= 8 ? 8 : Bits >= 4 ? 4 : Bits >= 2 ? 2 : 1;
  for_each_step(span, bytes, [&](SpanWords rows, int s) {
    Words codes = plane_step<kLow>(rows.codes, block, s);
    if constexpr (Bits > kLow) codes |= plane_step<Bits - kLow, kLow>(rows.codes + kLow * kSpanBlocks * kTileRows, block, s);
    return codes;
  });
}

ALWAYS_INLINE void unpack_table(const Matrices& matrices, SpanWords span, int block, BlockBytes& bytes) {
  const ByteTable table(matrices.is.table);
  for_each_step(span, bytes, [&](SpanWords rows, int s) { return table[plane_step<4>(rows.codes, block, s)]; });
}

// TRIT_BYTES and TRIT_POWERS in quant/blocks.py, for steps of four weights.
ALWAYS_INLINE void unpack_trits(const Matrices&, SpanWords span, int block, BlockBytes& bytes) {
  static constexpr uint16_t kPowers[] = {1, 3, 9, 27, 81};
  for_each_step(span, bytes, [&](SpanWords rows, int s) {
    const int step = block * kBlockSteps + s;
    const int word = block < 5 ? s : step < 60 ? 8 + s % 4 : 12, digit = block < 5 ? block : step < 60 ? step / 4 - 10 : s - 4;
    const Words four = load<Words>(rows.fields + word * kTileRows);
    // With a byte in the top of 16 bits, multiplying wraps it as the format does.
    const auto trit = [&](Words tops) { return Words(high_product(UnsignedShorts(tops) * kPowers[digit], 3)); };
    return trit(four << 8 & 0xFF00FF00) | trit(four & 0xFF00FF00) << 8;
  });
}

// For unpacking that is too heavy to compile into every loop. It takes all the blocks of a span in one call.
using SpanBytes = BlockBytes[kSpanBlocks];
using UnpackSpan = void (*)(const Matrices&, SpanWords, SpanBytes&);

template <Unpack Block>
void unpack_blocks(const Matrices& matrices, SpanWords span, SpanBytes& bytes) {
  for (int block = 0; block < kSpanBlocks; ++block) Block(matrices, span, block, bytes[block]);
}

// A level from `Codebook.words`, with the sign or nudge as its fourth bit, picks from the table. Each stage is done for
// the whole span, so that none waits for the stores of the one before.
template <int Width, int HighBits>
void unpack_codebook(const Matrices& matrices, SpanWords span, SpanBytes& bytes) {
  constexpr int kEntrySteps = Width / 4, kEntries = kBlock / Width, kHighStride = HighBits == 3 ? 4 : HighBits;
  const Description& is = matrices.is;
  const ByteTable table(is.table);
  for (int v = 0; v < kRowVectors; ++v) {
    const SpanWords rows = span.from_row(v * kLanes);
    alignas(64) uint32_t entries[kSpanBlocks][kEntries * kLanes];
    for (int block = 0; block < kSpanBlocks; ++block) {
      const Words highs = HighBits ? field_bits(rows.fields, is.high_indices, block * kEntries) : Words{};
      UNROLL for (int e = 0; e < kEntries; ++e) {
        const Words low = load<Words>(rows.fields + (block * kEntries / 4 + e / 4) * kTileRows) >> e % 4 * 8;
        store(entries[block] + e * kLanes, (low & 0xFF) | (highs >> e * kHighStride & ((1 << HighBits) - 1)) << 8);
      }
    }
    for (int block = 0; block < kSpanBlocks; ++block) look_up(matrices.codebook, entries[block]);

    const auto pick = [&](int block, auto flag_of) {
      UNROLL for (int s = 0; s < kBlockSteps; ++s) {
        const Words entry = load<Words>(entries[block] + s / kEntrySteps * kLanes);
        const Words levels = entry >> s % kEntrySteps * 2 & kEveryByte * (Width == 8 ? 3 : 7);
        bytes[block][v][s] = table[levels | (flag_of(s) & kEveryByte * 8)];
      }
    };
    if (is.code_bits) {
      for (int block = 0; block < kSpanBlocks; ++block) {
        const Words signs = load<Words>(rows.codes + block * kTileRows);
        pick(block, [&](int s) { return s < 3 ? signs << (3 - s) : signs >> (s - 3); });
      }
    } else {
      with_constant<1, 2, 4>(is.nudges.values / kSpanBlocks, [&](auto nudges) {
        for (int block = 0; block < kSpanBlocks; ++block) {
          const Words flags = field_bits(rows.fields, is.nudges, block * nudges.value);
          pick(block, [&](int s) { return Words(Ints(flags << (31 - s * nudges.value / kBlockSteps)) >> 31); });
        }
      });
    }
  }
}

UnpackSpan choose_unpack(const Description& is) {
  switch (is.coding) {
    case Coding::kTable: return unpack_blocks<unpack_table>;
    case Coding::kTrits: return unpack_blocks<unpack_trits>;
    case Coding::kCodebook:
      return with_constant<0, 1, 2, 3>(__builtin_ctz(is.codebook_words / 256), [&](auto high) -> UnpackSpan {
        return is.indices.values == kSpan / 8 ? unpack_codebook<8, high.value> : unpack_codebook<4, high.value>;
      });
    default:
      return with_constant<1, 2, 3, 4, 5, 6, 8>(is.code_bits, [](auto bits) -> UnpackSpan { return unpack_blocks<unpack_linear<bits.value>>; });
  }
}

}  // namespace
}  // namespace moejax
