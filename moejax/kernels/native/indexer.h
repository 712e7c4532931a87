#pragma once

#include <vector>

#include "loops.h"

namespace moejax {

// The operands of `run` in indexer/reference.py.
struct Indexer {
  const float* queries;  // [row][token][head][size]
  const float* keys;     // [page][block][size]
  int32_t* chosen;       // [row][token][count]
  int tokens, heads, size, page_blocks, row_pages, count, block_size;
};

void choose_blocks(const Indexer&, const std::vector<Row>&);

}  // namespace moejax
