#include "attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>

#include "thread_pool.h"

namespace moejax {
namespace {

constexpr int kStretchKeys = 512;

uint16_t to_bfloat16(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

void append(const float* fresh, int64_t count, Storage storage, void* cache, int64_t at) {
  if (storage == Storage::kFloat32) {
    std::copy_n(fresh, count, static_cast<float*>(cache) + at);
  } else {
    std::transform(fresh, fresh + count, static_cast<uint16_t*>(cache) + at, to_bfloat16);
  }
}

void append_tokens(const Sequence& s) {
  const int64_t head_stride = int64_t{s.capacity} * s.head_size, query_stride = s.query_heads * s.head_size;
  for (int64_t row = 0; row < int64_t{s.live} * s.key_heads; ++row) {
    const int64_t at = row % s.key_heads * head_stride + (s.start + row / s.key_heads) * s.head_size;
    append(s.new_keys + row * s.head_size, s.head_size, s.storage, s.keys, at);
    append(s.new_values + row * s.head_size, s.head_size, s.storage, s.values, at);
  }
  std::fill(s.results + s.live * query_stride, s.results + s.tokens * query_stride, 0.0f);
}

// A lone token has a block for each key head, too few for many cores. So its keys are cut into stretches, which are
// attended apart and then averaged by their shares of the softmax.
class Stretches {
 public:
  Stretches(const QueryBlock& whole, std::vector<QueryBlock>& blocks)
      : whole_(whole), count_(whole.start / kStretchKeys + 1), log_totals_(count_ * whole.group),
        results_(log_totals_.size() * whole.head_size) {
    for (int i = 0; i < count_; ++i) {
      QueryBlock& part = blocks.emplace_back(whole);
      part.first_key = i * kStretchKeys, part.key_limit = part.first_key + kStretchKeys;
      part.log_totals = &log_totals_[i * whole.group], part.results = &results_[i * whole.group * whole.head_size];
    }
  }

  void merge() const {
    const int size = whole_.head_size;
    for (int q = whole_.first; q < whole_.first + whole_.count; ++q) {
      float* result = whole_.results + q * size;
      float largest = -INFINITY, total = 0;
      for (int i = 0; i < count_; ++i) largest = std::max(largest, log_totals_[i * whole_.group + q]);
      std::fill_n(result, size, 0.0f);
      for (int at = q; at < count_ * whole_.group; at += whole_.group) {
        const float share = std::exp(log_totals_[at] - largest);
        for (int c = 0; c < size; ++c) result[c] += share * results_[at * size + c];
        total += share;
      }
      for (int c = 0; c < size; ++c) result[c] /= total;
    }
  }

 private:
  QueryBlock whole_;
  int count_;
  std::vector<float> log_totals_, results_;  // [stretch][query], and by column
};

void add_query_blocks(const Sequence& s, int head, std::vector<QueryBlock>& blocks, std::deque<Stretches>& stretched) {
  const int group = s.query_heads / s.key_heads, queries = s.live * group;
  const int64_t at = int64_t{head} * group * s.head_size;
  const int64_t cache_at = int64_t{head} * s.capacity * s.head_size * (s.storage == Storage::kFloat32 ? 4 : 2);
  for (int first = 0; first < queries; first += kBlockQueries) {
    const QueryBlock block{s.queries + at, s.results + at, static_cast<const char*>(s.keys) + cache_at,
                           static_cast<const char*>(s.values) + cache_at, s.storage, s.query_heads * s.head_size,
                           s.head_size, group, first, std::min(kBlockQueries, queries - first), s.start, s.scale,
                           0, s.capacity, nullptr, s.firsts};
    if (s.live == 1 && s.start >= kStretchKeys && !s.firsts) stretched.emplace_back(block, blocks);
    else blocks.push_back(block);
  }
}

}  // namespace

void append_and_attend(const std::vector<Sequence>& sequences) {
  run_in_parallel(sequences.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) { append_tokens(sequences[item]); });
  });
  std::vector<QueryBlock> blocks;
  std::deque<Stretches> stretched;
  for (int head = 0; head < sequences[0].key_heads; ++head) {
    for (const Sequence& sequence : sequences) add_query_blocks(sequence, head, blocks, stretched);
  }
  run_in_parallel(blocks.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) { loops().attend(blocks[item]); });
  });
  run_in_parallel(stretched.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) { stretched[item].merge(); });
  });
}

}  // namespace moejax
