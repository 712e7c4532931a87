// Attention's gradient, as in FlashAttention: the scores are worked out again, a block of tokens and keys at a time.
#pragma once

#include "attend.h"

namespace moejax {
namespace {

class AttentionBackward {
 public:
  AttentionBackward(const HeadGradient& job, float* scratch)
      : is_(job.forward), job_(job), size_(is_.head_size), stride_((size_ + 15) / 16 * 16 + 16), free_(scratch),
        queries_(take(is_.count, stride_)), d_results_(take(is_.count, stride_)), d_queries_(take(is_.count, stride_)),
        keys_(take(kBlockKeys, stride_)), d_keys_(take(kBlockKeys, stride_)), d_values_(take(kBlockKeys, stride_)),
        key_columns_(take(kWidestHead, kBlockKeys)), value_columns_(take(kWidestHead, kBlockKeys)),
        shares_(take(kBlockQueries, kBlockKeys)), d_scores_(take(kBlockQueries, kBlockKeys)), deltas_(take(is_.count, 1).at) {}

  void run() {
    for (int q = 0; q < is_.count; ++q) read_query(q);
    const int key_count = is_.position_of(is_.count - 1) + 1;
    for (int first = 0; first < key_count; first += kBlockKeys) through_keys({first, smaller(kBlockKeys, key_count - first), 0, size_});
    for (int q = 0; q < is_.count; ++q) {
      for (int c = 0; c < size_; ++c) job_.d_queries[is_.index_of(q) * size_ + c] = d_queries_[q][c] * is_.scale;
    }
  }

 private:
  Grid<float> take(int64_t rows, int stride) {
    free_ += rows * stride;
    return {free_ - rows * stride, stride};
  }

  void read_query(int q) {
    const int64_t at = is_.index_of(q) * size_;
    copy_padded(queries_[q], is_.queries + at, size_, is_.scale);
    copy_padded(d_results_[q], job_.d_results + at, size_);
    __builtin_memset(d_queries_[q], 0, sizeof(float) * stride_);
    Floats delta{};
    for (int c = 0; c < size_; c += kLanes) delta += load<Floats>(d_results_[q] + c) * load_first<Floats>(is_.results + at + c, size_ - c);
    deltas_[q] = reduce<float>(delta, kAdd);
  }

  void through_keys(Patch patch) {
    const CacheRows keys{static_cast<const char*>(is_.keys), is_.storage, size_};
    const CacheRows values{static_cast<const char*>(is_.values), is_.storage, size_};
    widen(keys, patch, values, keys_);
    widen_transposed(keys, patch, keys, key_columns_);
    widen_transposed(values, patch, values, value_columns_);
    const int first_query = larger(0, patch.first_key - is_.position_of(0));
    const int last_key = patch.first_key + patch.keys - 1;
    const int end_query = is_.window ? smaller(is_.count, last_key + is_.window - is_.position_of(0)) : is_.count;
    if (end_query <= first_query) return;
    for (int first = first_query; first < end_query; first += kBlockQueries) {
      through_block(patch, first, smaller(kBlockQueries, end_query - first), first > first_query);
    }
    for (int k = 0; k < patch.keys; ++k) {
      const int64_t at = int64_t{patch.first_key + k} * size_;
      for (int c = 0; c < size_; ++c) job_.d_keys[at + c] += d_keys_[k][c], job_.d_values[at + c] += d_values_[k][c];
    }
  }

  void through_block(Patch patch, int first, int count, bool keys_have_sums) {
    const Grid<float> queries = queries_.from(first, 0), d_results = d_results_.from(first, 0);
    using List = RowList<kBlockQueries>;
    multiply_dense({List(queries, count).rows}, count, size_, key_columns_, patch.keys, shares_, false);
    multiply_dense({List(d_results, count).rows}, count, size_, value_columns_, patch.keys, d_scores_, false);
    for (int q = 0; q < count; ++q) {
      const float log_total = is_.log_totals[is_.index_of(first + q)];
      for (int k = 0; k < patch.keys; k += kLanes) {
        const Ints key = patch.first_key + k + kLaneNumbers;
        const Ints visible = key <= is_.position_of(first + q) && key >= is_.first_key_of(first + q);
        const Floats share = visible ? exponential(load<Floats>(shares_[q] + k) - log_total) : Floats{};
        store(shares_[q] + k, share);
        store(d_scores_[q] + k, share * (load<Floats>(d_scores_[q] + k) - deltas_[first + q]));
      }
    }
    multiply_dense({List(d_scores_, count).rows}, count, patch.keys, keys_, size_, d_queries_.from(first, 0), true);
    const auto add_by_key = [&](Grid<float> by_query, Grid<float> right, Grid<float> sums) {
      const RowList<kBlockKeys> columns({by_query.at, 1}, patch.keys);
      multiply_dense({columns.rows, 0, by_query.stride}, patch.keys, count, right, size_, sums, keys_have_sums);
    };
    add_by_key(shares_, d_results, d_values_);
    add_by_key(d_scores_, queries, d_keys_);
  }

  const QueryBlock& is_;
  const HeadGradient& job_;
  const int size_, stride_;
  float* free_;
  const Grid<float> queries_, d_results_, d_queries_, keys_, d_keys_, d_values_, key_columns_, value_columns_, shares_, d_scores_;
  float* const deltas_;  // for each query, its result times that result's gradient
};

int64_t attend_backward_scratch(int tokens) {
  return 3 * (int64_t{tokens} + kBlockKeys) * kHeadStride + 2 * (kWidestHead + kBlockQueries) * kBlockKeys + tokens;
}

void attend_backward(const HeadGradient& job, float* scratch) { AttentionBackward(job, scratch).run(); }

}  // namespace
}  // namespace moejax
