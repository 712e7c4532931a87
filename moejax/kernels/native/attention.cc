// A sequence's keys are cut into stretches, counted from its first. A query attends to each alone, and the results are
// merged in order. That gives it the same bits whether one thread does it all, or many share the stretches.
#include "attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "scratch.h"
#include "thread_pool.h"

namespace moejax {
namespace {

constexpr size_t kMostSharedOut = 1 << 14;  // queries times stretches. Past this there are blocks enough for all threads

uint16_t to_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

void* cached(const AttentionLayer& layer, void* cache, int64_t page, int head, int position) {
  const int64_t element = ((page * layer.key_heads + head) * layer.page_tokens + position) * layer.head_size;
  return static_cast<char*>(cache) + element * (layer.storage == Storage::kFloat32 ? 4 : 2);
}

void append(const AttentionLayer& layer, const Row& row, const float* fresh, void* cache) {
  fresh += row.first_token * layer.key_heads * layer.head_size;
  for (int token = 0; token < row.live; ++token) {
    const int position = row.start + token, page = row.places[position / layer.page_tokens];
    for (int head = 0; head < layer.key_heads; ++head, fresh += layer.head_size) {
      void* const to = cached(layer, cache, page, head, position % layer.page_tokens);
      if (layer.storage == Storage::kFloat32) std::copy_n(fresh, layer.head_size, static_cast<float*>(to));
      else std::transform(fresh, fresh + layer.head_size, static_cast<uint16_t*>(to), to_bfloat16);
    }
  }
}

void clear_padding(const AttentionLayer& layer, const Row& row, float* by_token, int64_t width) {
  std::fill_n(by_token + (row.first_token + row.live) * width, (layer.tokens - row.live) * width, 0.0f);
}

// Tokens that follow each other in one sequence, and also in the operands.
struct Run {
  int64_t first_token;
  int tokens, start;
  const int32_t* pages;
  int first_key;  // where in the cache the sequence begins
};

void add_runs(const AttentionLayer& layer, const Row& row, std::vector<Run>& runs) {
  for (int token = 0; token < row.live; ++token) {
    const int position = row.start + token;
    const Run own{row.first_token + token, 1, position, row.places, row.firsts ? std::clamp(row.firsts[token], 0, position) : 0};
    Run* const last = runs.empty() ? nullptr : &runs.back();
    const bool continues = last && last->first_key == own.first_key && last->start + last->tokens == own.start &&
                           last->first_token + last->tokens == own.first_token &&
                           (token > 0 || std::equal(own.pages, own.pages + layer.row_pages, last->pages));
    if (continues) ++last->tokens;
    else runs.push_back(own);
  }
}

// All of a run's queries in some query heads that share a key head.
QueryBlock queries_of(const AttentionLayer& layer, const Run& run, int first_head, int heads) {
  const int64_t index = run.first_token * layer.query_heads + first_head;
  const int key_head = first_head / (layer.query_heads / layer.key_heads);
  const bool is_paged = layer.row_pages > 1;
  const int page = is_paged ? 0 : run.pages[0];
  return {layer.queries + index * layer.head_size, layer.results + index * layer.head_size, layer.log_totals + index,
          cached(layer, layer.keys, page, key_head, run.first_key), cached(layer, layer.values, page, key_head, run.first_key),
          layer.storage, layer.query_heads, layer.head_size, heads, 0, run.tokens * heads, run.start - run.first_key, layer.scale,
          is_paged ? run.pages : nullptr, int64_t{layer.key_heads} * layer.page_tokens};
}

int stretches_of(const QueryBlock& block) { return block.position_of(block.count - 1) / kStretchKeys + 1; }

void merge(const QueryBlock& block, Attended* whole, const Attended* later) {
  for (int q = 0; q < block.count; ++q) loops().merge_attended(whole[q], later[q], block.head_size);
}

void write_results(const QueryBlock& block, const Attended* whole) {
  for (int q = 0; q < block.count; ++q) {
    const int64_t index = block.index_of(q);
    const float inverse = 1 / whole[q].softmax.total;
    for (int c = 0; c < block.head_size; ++c) block.results[index * block.head_size + c] = whole[q].sums[c] * inverse;
    block.log_totals[index] = whole[q].softmax.peak + std::log(whole[q].softmax.total);
  }
}

void attend_by_block(const std::vector<QueryBlock>& blocks) {
  run_in_parallel(blocks.size(), [&](WorkQueue& queue) {
    Attended* const whole = thread_scratch<Attended>(2 * kBlockQueries);
    queue.for_each([&](int64_t item) {
      const QueryBlock& block = blocks[item];
      loops().attend(block, 0, whole);
      for (int stretch = 1; stretch < stretches_of(block); ++stretch) {
        loops().attend(block, stretch, whole + kBlockQueries);
        merge(block, whole, whole + kBlockQueries);
      }
      write_results(block, whole);
    });
  });
}

// A lone token has a block for each key head, too few for many cores.
void attend_by_stretch(const std::vector<QueryBlock>& blocks, size_t part_count) {
  struct Item {
    const QueryBlock& block;
    int stretch;
    Attended* parts;
  };
  std::vector<Item> items;
  std::vector<Attended*> wholes;
  Attended* parts = thread_scratch<Attended>(part_count);
  for (const QueryBlock& block : blocks) {
    wholes.push_back(parts);
    for (int stretch = 0; stretch < stretches_of(block); ++stretch, parts += block.count) items.push_back({block, stretch, parts});
  }
  run_in_parallel(items.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) { loops().attend(items[item].block, items[item].stretch, items[item].parts); });
  });
  run_in_parallel(blocks.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) {
      const QueryBlock& block = blocks[item];
      for (int stretch = 1; stretch < stretches_of(block); ++stretch) merge(block, wholes[item], wholes[item] + stretch * block.count);
      write_results(block, wholes[item]);
    });
  });
}

}  // namespace

void append_and_attend(const AttentionLayer& layer, const std::vector<Row>& rows, const float* new_keys, const float* new_values) {
  run_in_parallel(rows.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) {
      append(layer, rows[item], new_keys, layer.keys);
      append(layer, rows[item], new_values, layer.values);
      clear_padding(layer, rows[item], layer.results, layer.query_heads * layer.head_size);
      clear_padding(layer, rows[item], layer.log_totals, layer.query_heads);
    });
  });
  std::vector<Run> runs;
  for (const Row& row : rows) add_runs(layer, row, runs);

  std::vector<QueryBlock> blocks;
  size_t queries = 0, parts = 0;
  const int group = layer.query_heads / layer.key_heads;
  for (int head = 0; head < layer.query_heads; head += group) {
    for (const Run& run : runs) {
      QueryBlock block = queries_of(layer, run, head, group);
      for (const int count = block.count; block.first < count; block.first += kBlockQueries) {
        block.count = std::min(kBlockQueries, count - block.first);
        blocks.push_back(block);
        queries += block.count, parts += size_t(block.count) * stretches_of(block);
      }
    }
  }
  const bool few_blocks = blocks.size() < 2 * size_t(thread_count());
  if (few_blocks && parts > queries && parts <= kMostSharedOut) attend_by_stretch(blocks, parts);
  else attend_by_block(blocks);
}

void attend_backward(const AttentionLayer& layer, const std::vector<Row>& rows, const float* d_results, float* d_queries,
                     float* d_keys, float* d_values) {
  for (const Row& row : rows) clear_padding(layer, row, d_queries, layer.query_heads * layer.head_size);
  const int64_t head_elements = int64_t{layer.page_tokens} * layer.head_size;
  run_in_parallel(rows.size() * layer.query_heads, [&](WorkQueue& queue) {
    float* const scratch = thread_scratch<float>(loops().attend_backward_scratch(layer.tokens));
    queue.for_each([&](int64_t item) {
      std::fill_n(d_keys + item * head_elements, head_elements, 0.0f);
      std::fill_n(d_values + item * head_elements, head_elements, 0.0f);
      std::vector<Run> runs;
      add_runs(layer, rows[item / layer.query_heads], runs);
      for (const Run& run : runs) {
        const QueryBlock forward = queries_of(layer, run, item % layer.query_heads, 1);
        const int64_t query_at = forward.queries - layer.queries, key_at = item * head_elements + int64_t{run.first_key} * layer.head_size;
        loops().attend_backward({forward, d_results + query_at, d_queries + query_at, d_keys + key_at, d_values + key_at}, scratch);
      }
    });
  });
}

}  // namespace moejax
