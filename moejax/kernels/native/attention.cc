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

constexpr size_t kMostSharedOut = 1 << 14;  // queries times stretches. Past this there are tasks enough for all threads

uint16_t to_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

int element_bytes(const AttentionLayer& layer) { return layer.storage == Storage::kFloat32 ? 4 : 2; }

char* cached(const AttentionLayer& layer, void* cache, int size, int64_t page, int head, int position) {
  return static_cast<char*>(cache) + ((page * layer.key_heads + head) * layer.page_tokens + position) * size * element_bytes(layer);
}

void append(const AttentionLayer& layer, const Row& row, const float* fresh, void* cache, int size) {
  fresh += row.first_token * layer.key_heads * size;
  for (int token = 0; token < row.live; ++token) {
    const int position = row.start + token, page = row.places[position / layer.page_tokens];
    for (int head = 0; head < layer.key_heads; ++head, fresh += size) {
      void* const to = cached(layer, cache, size, page, head, position % layer.page_tokens);
      if (layer.storage == Storage::kFloat32) std::copy_n(fresh, size, static_cast<float*>(to));
      else std::transform(fresh, fresh + size, static_cast<uint16_t*>(to), to_bfloat16);
    }
  }
}

void clear_padding(const AttentionLayer& layer, const Row& row, float* by_token, int64_t width) {
  std::fill_n(by_token + (row.first_token + row.live) * width, (layer.tokens - row.live) * width, 0.0f);
}

// All of a run's queries in some query heads that share a key head.
QueryBlock queries_of(const AttentionLayer& layer, const Run& run, int first_head, int heads) {
  const int64_t index = run.first_token * layer.query_heads + first_head;
  const int key_head = first_head / (layer.query_heads / layer.key_heads);
  const bool is_paged = layer.row_pages > 1;
  const int page = is_paged ? 0 : run.pages[0];
  return {layer.queries + index * layer.head_size, layer.results + index * layer.value_size, layer.log_totals + index,
          cached(layer, layer.keys, layer.key_size, page, key_head, run.first_key),
          cached(layer, layer.values, layer.value_size, page, key_head, run.first_key),
          layer.storage, layer.query_heads, layer.head_size, layer.key_size, layer.value_size, heads, 0, run.tokens * heads,
          run.start - run.first_key, layer.window, layer.scale, is_paged ? run.pages : nullptr,
          int64_t{layer.key_heads} * layer.page_tokens};
}

// Some queries, and which keys they see. One token that has chosen its blocks sees those as a short sequence.
struct Task {
  const AttentionLayer& layer;
  QueryBlock block;
  const int32_t* chosen = nullptr;
  int unfinished = 0;  // the block that follows those chosen

  int first_stretch() const { return block.first_key_of(0) / kStretchKeys; }
  int stretches() const { return block.position_of(block.count - 1) / kStretchKeys + 1 - first_stretch(); }

  // `number` counts from the first stretch that any of the queries sees.
  void attend(int number, Attended* attended) const {
    if (!chosen) return loops().attend(block, first_stretch() + number, attended);
    const size_t row_bytes = size_t(block.head_size) * element_bytes(layer);
    char* const keys = thread_scratch<char>(2 * kStretchKeys * row_bytes);
    char* const values = keys + kStretchKeys * row_bytes;
    const int first = number * kStretchKeys, count = std::min(kStretchKeys, block.start + 1 - first);
    for (int at = 0; at < count; at += layer.block_size) {
      const int rank = (first + at) / layer.block_size;
      const int position = layer.block_size * (rank < layer.block_count ? chosen[rank] : unfinished);
      const size_t from = (block.place_of(position / kStretchKeys) + position % kStretchKeys) * row_bytes;
      const size_t bytes = std::min(layer.block_size, count - at) * row_bytes;
      std::memcpy(keys + at * row_bytes, static_cast<const char*>(block.keys) + from, bytes);
      std::memcpy(values + at * row_bytes, static_cast<const char*>(block.values) + from, bytes);
    }
    QueryBlock gathered = block;
    gathered.keys = keys, gathered.values = values, gathered.pages = nullptr, gathered.start = count - 1;
    loops().attend(gathered, 0, attended);
  }
};

void add_tasks(Task task, std::vector<Task>& tasks) {
  for (const int count = task.block.count; task.block.first < count; task.block.first += kBlockQueries) {
    task.block.count = std::min(kBlockQueries, count - task.block.first);
    tasks.push_back(task);
  }
}

// A sequence's first tokens have no more blocks than they may choose, so they see all keys, and go together.
void add_tasks(const AttentionLayer& layer, const Run& run, int first_head, std::vector<Task>& tasks) {
  const int group = layer.query_heads / layer.key_heads, size = layer.block_size, before = run.start - run.first_key;
  Run dense = run;
  if (layer.blocks) dense.tokens = std::clamp((layer.block_count + 1) * size - 1 - before, 0, run.tokens);
  add_tasks({layer, queries_of(layer, dense, first_head, group)}, tasks);
  for (int token = dense.tokens; token < run.tokens; ++token) {
    const int length = before + token + 1, seen = layer.block_count * size + length % size;
    const Run own{run.first_token + token, 1, run.first_key + seen - 1, run.pages, run.first_key};
    add_tasks({layer, queries_of(layer, own, first_head, group), layer.blocks + own.first_token * layer.block_count, length / size}, tasks);
  }
}

void merge(const QueryBlock& block, Attended* whole, const Attended* later) {
  for (int q = 0; q < block.count; ++q) loops().merge_attended(whole[q], later[q], block.value_size);
}

void write_results(const QueryBlock& block, const Attended* whole) {
  for (int q = 0; q < block.count; ++q) {
    const int64_t index = block.index_of(q);
    const float inverse = 1 / whole[q].softmax.total;
    for (int c = 0; c < block.value_size; ++c) block.results[index * block.value_size + c] = whole[q].sums[c] * inverse;
    block.log_totals[index] = whole[q].softmax.peak + std::log(whole[q].softmax.total);
  }
}

void attend_by_task(const std::vector<Task>& tasks) {
  run_in_parallel(tasks.size(), [&](WorkQueue& queue) {
    Attended* const whole = thread_scratch<Attended>(2 * kBlockQueries);
    queue.for_each([&](int64_t item) {
      const Task& task = tasks[item];
      task.attend(0, whole);
      for (int stretch = 1; stretch < task.stretches(); ++stretch) {
        task.attend(stretch, whole + kBlockQueries);
        merge(task.block, whole, whole + kBlockQueries);
      }
      write_results(task.block, whole);
    });
  });
}

// A lone token has a task for each key head, too few for many cores.
void attend_by_stretch(const std::vector<Task>& tasks, size_t part_count) {
  struct Item {
    const Task& task;
    int stretch;
    Attended* parts;
  };
  std::vector<Item> items;
  std::vector<Attended*> wholes;
  Attended* parts = thread_scratch<Attended>(part_count);
  for (const Task& task : tasks) {
    wholes.push_back(parts);
    for (int stretch = 0; stretch < task.stretches(); ++stretch, parts += task.block.count) items.push_back({task, stretch, parts});
  }
  run_in_parallel(items.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) { items[item].task.attend(items[item].stretch, items[item].parts); });
  });
  run_in_parallel(tasks.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) {
      const QueryBlock& block = tasks[item].block;
      for (int stretch = 1; stretch < tasks[item].stretches(); ++stretch) merge(block, wholes[item], wholes[item] + stretch * block.count);
      write_results(block, wholes[item]);
    });
  });
}

}  // namespace

void add_runs(const Row& row, int row_pages, std::vector<Run>& runs) {
  for (int token = 0; token < row.live; ++token) {
    const int position = row.start + token;
    const Run own{row.first_token + token, 1, position, row.places, row.firsts ? std::clamp(row.firsts[token], 0, position) : 0};
    Run* const last = runs.empty() ? nullptr : &runs.back();
    const bool continues = last && last->first_key == own.first_key && last->start + last->tokens == own.start &&
                           last->first_token + last->tokens == own.first_token &&
                           (token > 0 || std::equal(own.pages, own.pages + row_pages, last->pages));
    if (continues) ++last->tokens;
    else runs.push_back(own);
  }
}

bool names_only_finished_blocks(const AttentionLayer& layer, const std::vector<Row>& rows) {
  std::vector<Run> runs;
  for (const Row& row : rows) add_runs(row, layer.row_pages, runs);
  for (const Run& run : runs) {
    for (int token = 0; token < run.tokens; ++token) {
      const int finished = (run.start - run.first_key + token + 1) / layer.block_size;
      const int32_t* const chosen = layer.blocks + (run.first_token + token) * layer.block_count;
      const auto is_outside = [&](int32_t block) { return block < 0 || block >= finished; };
      if (finished > layer.block_count && std::any_of(chosen, chosen + layer.block_count, is_outside)) return false;
    }
  }
  return true;
}

void append_and_attend(const AttentionLayer& layer, const std::vector<Row>& rows, const float* new_keys, const float* new_values) {
  run_in_parallel(rows.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) {
      append(layer, rows[item], new_keys, layer.keys, layer.key_size);
      append(layer, rows[item], new_values, layer.values, layer.value_size);
      clear_padding(layer, rows[item], layer.results, layer.query_heads * layer.value_size);
      clear_padding(layer, rows[item], layer.log_totals, layer.query_heads);
    });
  });
  std::vector<Run> runs;
  for (const Row& row : rows) add_runs(row, layer.row_pages, runs);

  std::vector<Task> tasks;
  for (int head = 0; head < layer.query_heads; head += layer.query_heads / layer.key_heads) {
    for (const Run& run : runs) add_tasks(layer, run, head, tasks);
  }
  size_t queries = 0, parts = 0;
  for (const Task& task : tasks) queries += task.block.count, parts += size_t(task.block.count) * task.stretches();
  const bool few_tasks = tasks.size() < 2 * size_t(thread_count());
  if (few_tasks && parts > queries && parts <= kMostSharedOut) attend_by_stretch(tasks, parts);
  else attend_by_task(tasks);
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
      add_runs(rows[item / layer.query_heads], layer.row_pages, runs);
      for (const Run& run : runs) {
        const QueryBlock forward = queries_of(layer, run, item % layer.query_heads, 1);
        const int64_t query_at = forward.queries - layer.queries, key_at = item * head_elements + int64_t{run.first_key} * layer.head_size;
        loops().attend_backward({forward, d_results + query_at, d_queries + query_at, d_keys + key_at, d_values + key_at}, scratch);
      }
    });
  });
}

}  // namespace moejax
