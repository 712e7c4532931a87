#pragma once

#include <vector>

#include "loops.h"

namespace moejax {

// One sequence's new tokens, of which the first `live` are real, and its cache, which holds `start`.
struct Sequence {
  const float *queries, *new_keys, *new_values;  // [token][head][head size]
  void *keys, *values;                           // [key head][position][head size]
  float* results;
  Storage storage;
  int tokens, live, start, capacity;
  int query_heads, key_heads, head_size;
  float scale;
  const int32_t* firsts;  // if given: for each token, the first position that it sees
};

// Appends all live tokens to their caches, and then attends. The other tokens' results are zero.
void append_and_attend(const std::vector<Sequence>&);

}  // namespace moejax
