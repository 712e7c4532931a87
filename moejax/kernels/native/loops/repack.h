// Applies a `BitMoves` table (quant/layouts.py) to a tile of rows, as they come from a file.
#pragma once

#include "../loops.h"
#include "vector.h"

namespace moejax {
namespace {

// With zeros from the end of the row on.
ALWAYS_INLINE Words load_bytes(const uint8_t* from, int64_t bytes_left) {
  if (bytes_left >= int64_t{sizeof(Words)}) return load<Words>(from);
  if (bytes_left <= 0) return Words{};
  if (bytes_left % 4 == 0) return load_first<Words>(from, bytes_left / 4);
  char padded[sizeof(Words)] = {};
  __builtin_memcpy(padded, from, bytes_left);
  return load<Words>(padded);
}

// Writes words[word of the span], each with a lane for every row. What follows the span comes along, and is never used.
ALWAYS_INLINE void gather_span(const Repacking& job, const uint8_t* first_row, int rows, int64_t at, Words* words) {
  for (int first = 0; 4 * first < job.span_bytes; first += kLanes, at += sizeof(Words)) {
    Words square[kLanes];
    UNROLL for (int row = 0; row < kLanes; ++row) {
      square[row] = row < rows ? load_bytes(first_row + row * job.row_bytes + at, job.row_bytes - at) : Words{};
    }
    transpose(square);
    UNROLL for (int w = 0; w < kLanes; ++w) words[first + w] = square[w];
  }
}

void repack_tile(const Repacking& job, const uint8_t* first_row, int rows, uint32_t* to) {
  constexpr int kVectors = kTileRows / kLanes;
  Words words[kVectors][kMostSpanWords];
  for (int64_t at = 0; at < job.row_bytes; at += job.span_bytes) {
    for (int v = 0; v < kVectors; ++v) gather_span(job, first_row + v * kLanes * job.row_bytes, rows - v * kLanes, at, words[v]);
    for (int64_t target = 0; target < job.span_words; ++target, to += kTileRows) {
      Words moved[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) moved[v] = Words{} + job.flips[target];
      for (int64_t m = target * job.moves; m < (target + 1) * job.moves && job.masks[m]; ++m) {
        const uint32_t left = job.rotations[m], right = -left % 32, mask = job.masks[m];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Words source = words[v][job.sources[m]];
          moved[v] ^= (source << left | source >> right) & mask;
        }
      }
      UNROLL for (int v = 0; v < kVectors; ++v) store(to + v * kLanes, moved[v]);
    }
  }
}

}  // namespace
}  // namespace moejax
