// Applies a `BitMoves` table (quant/layouts.py) to a tensor as it loads, a tile of rows at a time.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "export.h"
#include "loops.h"
#include "thread_pool.h"

namespace moejax {

// Mirrors `_Repacking` in native/weights.py.
struct Repacking {
  const uint8_t* file_bytes;
  uint32_t* tiles;
  const uint32_t *sources, *rotations, *masks, *flips;
  int64_t experts, rows, row_bytes, span_bytes, span_words, moves;
};

namespace {

using TileWord = std::array<uint32_t, kTileRows>;

void gather_span(const Repacking& job, const uint8_t* first_row, int rows, int64_t bytes, std::vector<TileWord>& words) {
  if (rows < kTileRows || bytes < job.span_bytes) std::fill(words.begin(), words.end(), TileWord{});
  for (int row = 0; row < rows; ++row) {
    const uint8_t* from = first_row + row * job.row_bytes;
    for (int64_t w = 0; w < bytes / 4; ++w) std::memcpy(&words[w][row], from + 4 * w, 4);
    if (bytes % 4) std::memcpy(&words[bytes / 4][row], from + bytes / 4 * 4, bytes % 4);
  }
}

TileWord move_bits(const Repacking& job, const std::vector<TileWord>& words, int64_t target) {
  TileWord result;
  result.fill(job.flips[target]);
  for (int64_t m = target * job.moves; m < (target + 1) * job.moves && job.masks[m]; ++m) {
    const TileWord& source = words[job.sources[m]];
    const uint32_t left = job.rotations[m], low = (1u << left) - 1, mask = job.masks[m];
    // Written as two masked shifts, which every compiler vectorises; a rotation may stay scalar.
    for (int row = 0; row < kTileRows; ++row) {
      result[row] ^= (source[row] << left & mask) | (source[row] >> (-left % 32) & mask & low);
    }
  }
  return result;
}

}  // namespace

MOEJAX_EXPORT void moejax_repack(const Repacking& job) {
  const int64_t tiles = (job.rows + kTileRows - 1) / kTileRows;
  const int64_t spans = (job.row_bytes + job.span_bytes - 1) / job.span_bytes;
  run_in_parallel(job.experts * tiles, [&](WorkQueue& queue) {
    std::vector<TileWord> words((job.span_bytes + 3) / 4);
    queue.for_each([&](int64_t tile) {
      const int64_t first = tile % tiles * kTileRows;
      const uint8_t* first_row = job.file_bytes + (tile / tiles * job.rows + first) * job.row_bytes;
      uint32_t* to = job.tiles + tile * spans * job.span_words * kTileRows;
      for (int64_t at = 0; at < job.row_bytes; at += job.span_bytes) {
        gather_span(job, first_row + at, std::min<int64_t>(kTileRows, job.rows - first),
                    std::min(job.span_bytes, job.row_bytes - at), words);
        for (int64_t w = 0; w < job.span_words; ++w) to = std::copy_n(move_bits(job, words, w).data(), kTileRows, to);
      }
    });
  });
}

}  // namespace moejax
