#pragma once

#include <vector>

#include "loops.h"

namespace moejax {

// The operands of attention/__init__.py.
struct AttentionLayer {
  const float* queries;         // [row][token][query head][head size]
  void *keys, *values;          // [page][key head][position][key size or value size]
  float *results, *log_totals;  // a value for each query, and the log of its softmax divisor
  Storage storage;
  int tokens, page_tokens, row_pages, query_heads, key_heads, head_size, key_size, value_size;
  float scale;
  int window;
  const int32_t* blocks = nullptr;  // [row][token][block count]
  int block_count = 0, block_size = 0;
};

// Tokens that follow each other in one sequence, and also in the operands.
struct Run {
  int64_t first_token;
  int tokens, start;
  const int32_t* pages;
  int first_key;  // where in the cache the sequence begins
};

void add_runs(const Row&, int row_pages, std::vector<Run>&);

// The chosen blocks index memory, so they are checked first.
bool names_only_finished_blocks(const AttentionLayer&, const std::vector<Row>&);

// Appends all live tokens to their caches, and then attends. The other tokens' results are zero.
void append_and_attend(const AttentionLayer&, const std::vector<Row>&, const float* new_keys, const float* new_values);

// Each query head has its own gradients of the keys and values, [row][query head][position][head size], so that heads
// can work apart.
void attend_backward(const AttentionLayer&, const std::vector<Row>&, const float* d_results, float* d_queries, float* d_keys,
                     float* d_values);

}  // namespace moejax
