// Sparse attention's choice: each token scores the finished blocks of its sequence, and keeps the best.
#include "indexer.h"

#include <algorithm>
#include <functional>

#include "attention.h"
#include "scratch.h"
#include "thread_pool.h"

namespace moejax {
namespace {

int finished_blocks(const Indexer& indexer, const Run& run, int token) {
  return (run.start - run.first_key + token + 1) / indexer.block_size;
}

// Writes scores[token][block].
void score_blocks(const Indexer& indexer, const Run& run, int blocks, float* scores) {
  const IndexQueries queries{indexer.queries + run.first_token * indexer.heads * indexer.size, run.tokens, indexer.heads, indexer.size};
  const int first_place = (run.first_key + indexer.block_size - 1) / indexer.block_size;
  for (int block = 0; block < blocks;) {
    const int page = (first_place + block) / indexer.page_blocks, within = (first_place + block) % indexer.page_blocks;
    const int count = std::min(blocks - block, indexer.page_blocks - within);
    const float* const keys = indexer.keys + (int64_t{run.pages[page]} * indexer.page_blocks + within) * indexer.size;
    loops().score_keys(queries, keys, count, scores + block, blocks);
    block += count;
  }
}

// Writes the best `count` blocks, in their own order. Of equal scores, the earlier wins.
void keep_best(const float* scores, int blocks, int count, float* spare, int32_t* chosen) {
  std::copy_n(scores, blocks, spare);
  std::nth_element(spare, spare + count - 1, spare + blocks, std::greater<>());
  const float least = spare[count - 1];
  int ties = std::count(spare, spare + count, least);
  for (int block = 0; block < blocks; ++block) {
    if (scores[block] > least || (scores[block] == least && ties-- > 0)) *chosen++ = block;
  }
}

}  // namespace

void choose_blocks(const Indexer& indexer, const std::vector<Row>& rows) {
  std::fill_n(indexer.chosen, rows.size() * indexer.tokens * indexer.count, 0);
  std::vector<Run> runs, pieces;
  for (const Row& row : rows) add_runs(row, indexer.row_pages, runs);
  const int most = kBlockQueries / indexer.heads;
  for (const Run& run : runs) {
    for (int token = 0; token < run.tokens; token += most) {
      pieces.push_back({run.first_token + token, std::min(most, run.tokens - token), run.start + token, run.pages, run.first_key});
    }
  }
  run_in_parallel(pieces.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) {
      const Run& piece = pieces[item];
      const int blocks = finished_blocks(indexer, piece, piece.tokens - 1);
      float* const scores = thread_scratch<float>(size_t(piece.tokens + 1) * blocks);
      if (blocks > indexer.count) score_blocks(indexer, piece, blocks, scores);
      for (int token = 0; token < piece.tokens; ++token) {
        int32_t* const chosen = indexer.chosen + (piece.first_token + token) * indexer.count;
        const int own = finished_blocks(indexer, piece, token);
        if (own > indexer.count) keep_best(scores + int64_t{token} * blocks, own, indexer.count, scores + int64_t{piece.tokens} * blocks, chosen);
        else for (int block = 0; block < own; ++block) chosen[block] = block;
      }
    });
  });
}

}  // namespace moejax
