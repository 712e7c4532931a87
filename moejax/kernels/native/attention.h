#pragma once

#include <vector>

#include "loops.h"

namespace moejax {

// The operands of attention/__init__.py.
struct AttentionLayer {
  const float* queries;         // [row][token][query head][head size]
  void *keys, *values;          // [page][key head][position][head size]
  float *results, *log_totals;  // as the queries, and the log of each one's softmax divisor
  Storage storage;
  int tokens, page_tokens, row_pages, query_heads, key_heads, head_size;
  float scale;
};

// Appends all live tokens to their caches, and then attends. The other tokens' results are zero.
void append_and_attend(const AttentionLayer&, const std::vector<Row>&, const float* new_keys, const float* new_values);

// Each query head has its own gradients of the keys and values, [row][query head][position][head size], so that heads
// can work apart.
void attend_backward(const AttentionLayer&, const std::vector<Row>&, const float* d_results, float* d_queries, float* d_keys,
                     float* d_values);

}  // namespace moejax
