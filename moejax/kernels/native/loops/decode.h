// Packed weights as float32: for float8 codes, and for gradients.
#pragma once

#include "dense.h"
#include "float_product.h"
#include "unpack.h"

namespace moejax {
namespace {

using Line = float[kTileRows];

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
void decode_packed(const Matrices& matrices, SpanWords span, const uint32_t* upcoming, Line* columns) {
  const UnpackSpan unpack = choose_unpack(matrices.is);
  const bool float8 = matrices.is.coding == Coding::kFloat8;
  for (int row = 0; row < kTileRows; row += kRowVectors * kLanes) {
    Floats scales[kRowVectors][kSpan / GroupSize], offsets[kRowVectors][kSpan / GroupSize];
    decode_scales(matrices.is, span.fields + row, scales, offsets);
    SpanBytes unpacked;
    unpack(matrices, span.from_row(row), unpacked);
    for (int block = 0; block < kSpanBlocks; ++block) {
      const int share = matrices.is.span_words * kRowVectors * kLanes / kSpanBlocks;
      prefetch(upcoming + row * matrices.is.span_words + block * share, 4 * share);
      const BlockBytes& bytes = unpacked[block];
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

// Writes columns[column of the span][row of the tile], and fetches the span at `upcoming`.
void decode_span(const Matrices& matrices, SpanWords span, const uint32_t* upcoming, Line* columns) {
  const auto decode = is_unscaled_float8(matrices.is) ? decode_packed<32, true>
                      : matrices.is.group_size == 16  ? decode_packed<16>
                                                      : decode_packed<32>;
  decode(matrices, span, upcoming, columns);
}

}  // namespace
}  // namespace moejax
