#include "product.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "scratch.h"
#include "thread_pool.h"

namespace moejax {

Schedule::Schedule(const int32_t* ids, int64_t assignments, int experts, int most_in_a_batch)
    : order(assignments), starts(experts + 1) {
  for (int64_t a = 0; a < assignments; ++a) {
    if (ids[a] == kNoExpert) skipped.push_back(a);
    else ++starts[ids[a] + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int expert = 0; expert < experts; ++expert) {
    // Equal batches: unpacking costs the same for one token as for a full batch.
    int64_t first = starts[expert], left = starts[expert + 1] - first;
    for (int64_t pieces = (left + most_in_a_batch - 1) / most_in_a_batch; pieces > 0; --pieces) {
      const int count = left / pieces;
      batches.push_back({expert, count, first});
      first += count, left -= count;
    }
  }
  std::vector<int64_t> next = starts;
  for (int64_t a = 0; a < assignments; ++a) {
    if (ids[a] != kNoExpert) order[next[ids[a]]++] = a;
  }
}

void Schedule::clear_skipped(float* result, int width) const {
  for (const int64_t a : skipped) std::fill_n(result + a * width, width, 0.0f);
}

namespace {

int tiles_of(const Weight& weight) { return (weight.base.is.rows + kTileRows - 1) / kTileRows; }

struct alignas(64) TileSums {
  float values[kBatchTokens * kTileRows];
};

// One thread's current batch, rounded to 8 bits when packed weights first need it.
class Worker {
 public:
  Worker(const Schedule& schedule, Activations x) : schedule_(schedule), x_(x) {}

  void multiply_tile(const Schedule::Batch& batch, const Weight& weight, int tile, float* sums) {
    if (&batch != batch_) take(batch);
    const Description& is = weight.base.is;
    if (is.storage == Storage::kPacked && is.coding != Coding::kFloat8 && !rounded_) {
      tokens_.blocks = thread_scratch<ActivationBlock>(size_t(batch.count) * (is.columns + kSpan) / kBlock);
      loops_.round_activations(tokens_, is.columns);
      rounded_ = true;
    }
    loops_.multiply_tile(weight.base, batch.expert, tile, tokens_, sums);
    if (weight.update) add_update(*weight.update, tile, sums);
  }

  // A tile's results lie a row apart, where no processor foresees them. They are fetched while it is multiplied.
  void prefetch_results(const Schedule::Batch& batch, int tile, int rows, const float* result) const {
    for (int t = 0; t < batch.count; ++t) {
      const float* to = result + schedule_.order[batch.first + t] * rows + tile * kTileRows;
      __builtin_prefetch(to, 1, 2), __builtin_prefetch(to + kTileRows / 2, 1, 2);
    }
  }

  void scatter(const float* sums, int tile, int rows, float* result) const {
    const int first = tile * kTileRows;
    for (int t = 0; t < batch_->count; ++t) {
      float* to = result + schedule_.order[batch_->first + t] * rows + first;
      // A constant size needs no call.
      if (rows - first >= kTileRows) std::memcpy(to, sums + t * kTileRows, sizeof(float) * kTileRows);
      else std::copy_n(sums + t * kTileRows, rows - first, to);
    }
  }

 private:
  // The batch after an update's first factor.
  struct Narrowed {
    const Update* update;
    std::vector<float> rows;
  };

  void take(const Schedule::Batch& batch) {
    const auto row_of = [&](int t) { return x_.of(schedule_.order[batch.first + t]); };
    // In decoding, every expert reads the same token.
    rounded_ = rounded_ && batch.count == 1 && tokens_.count == 1 && tokens_.rows[0] == row_of(0);
    batch_ = &batch;
    tokens_.count = batch.count;
    tokens_.experts_skipped = batch_ == &schedule_.batches.back() ? 0 : batch_[1].expert - batch.expert - 1;
    for (int t = 0; t < batch.count; ++t) tokens_.rows[t] = row_of(t);
    narrowed_.clear();
  }

  const float* narrowed_by(const Update& update) {
    for (const Narrowed& known : narrowed_) {
      if (known.update == &update) return known.rows.data();
    }
    const int rank = update.a.is.rows;
    std::vector<float> rows(size_t(tokens_.count) * rank);
    for (int first = 0; first < rank; first += kTileRows) {
      TileSums sums;
      loops_.multiply_tile(update.a, batch_->expert, first / kTileRows, tokens_, sums.values);
      for (int t = 0; t < tokens_.count; ++t) {
        for (int r = first; r < std::min(rank, first + kTileRows); ++r) rows[t * rank + r] = update.scale * sums.values[t * kTileRows + r - first];
      }
    }
    return narrowed_.emplace_back(Narrowed{&update, std::move(rows)}).rows.data();
  }

  // Rounded step by step as in `with_updates`, which gives the same bits unfused.
  void add_update(const Update& update, int tile, float* sums) {
    const float* const rows = narrowed_by(update);
    TokenBatch narrow;
    narrow.count = tokens_.count;
    for (int t = 0; t < narrow.count; ++t) narrow.rows[t] = rows + t * update.a.is.rows;
    TileSums change;
    loops_.multiply_tile(update.b, batch_->expert, tile, narrow, change.values);
    const int rows_in_tile = std::min(kTileRows, update.b.is.rows - tile * kTileRows);
    for (int at = 0; at < narrow.count * kTileRows; at += kTileRows) {
      for (int r = 0; r < rows_in_tile; ++r) sums[at + r] += change.values[at + r];
    }
  }

  const Loops& loops_ = loops();
  const Schedule& schedule_;
  const Activations x_;
  const Schedule::Batch* batch_ = nullptr;
  TokenBatch tokens_;
  bool rounded_ = false;
  std::vector<Narrowed> narrowed_;
};

template <typename Visit>
void for_each_tile(const Schedule& schedule, Activations x, int tiles, Visit visit) {
  run_in_parallel(int64_t{tiles} * schedule.batches.size(), [&](WorkQueue& queue) {
    Worker worker(schedule, x);
    queue.for_each([&](int64_t item) { visit(worker, schedule.batches[item / tiles], int(item % tiles)); });
  });
}

}  // namespace

std::vector<Weight> read_weights(const int32_t* at, const int32_t* end, const std::function<const void*()>& next_values) {
  const auto read = [&](Matrices& matrices) {
    std::memcpy(&matrices.is, at, sizeof(Description));
    at += sizeof(Description) / sizeof(int32_t);
    matrices.codebook = reinterpret_cast<const uint32_t*>(at);
    at += matrices.is.codebook_words;
    matrices.values = next_values();
  };
  std::vector<Weight> weights;
  weights.reserve(3);
  while (at < end) {
    Weight& weight = weights.emplace_back();
    read(weight.base);
    if (!*at++) continue;
    Update& update = weight.update.emplace();
    std::memcpy(&update.scale, at++, sizeof(float));
    read(update.a);
    read(update.b);
  }
  return weights;
}

void multiply(const Schedule& schedule, Activations x, const std::vector<Weight>& weights, const std::vector<float*>& results) {
  int tiles = 0;
  for (size_t which = 0; which < weights.size(); ++which) {
    tiles += tiles_of(weights[which]);
    schedule.clear_skipped(results[which], weights[which].base.is.rows);
  }
  for_each_tile(schedule, x, tiles, [&](Worker& worker, const Schedule::Batch& batch, int tile) {
    size_t which = 0;
    while (tile >= tiles_of(weights[which])) tile -= tiles_of(weights[which++]);
    TileSums sums;
    worker.prefetch_results(batch, tile, weights[which].base.is.rows, results[which]);
    worker.multiply_tile(batch, weights[which], tile, sums.values);
    worker.scatter(sums.values, tile, weights[which].base.is.rows, results[which]);
  });
}

void apply_experts(const Schedule& schedule, Activations x, const std::vector<Weight>& weights, float* hidden, float* outputs) {
  const Weight &gate = weights[0], &up = weights[1], &down = weights[2];
  for_each_tile(schedule, x, tiles_of(gate), [&](Worker& worker, const Schedule::Batch& batch, int tile) {
    TileSums gated, linear;
    worker.prefetch_results(batch, tile, gate.base.is.rows, hidden);
    worker.multiply_tile(batch, gate, tile, gated.values);
    worker.multiply_tile(batch, up, tile, linear.values);
    loops().swiglu(gated.values, linear.values, batch.count * kTileRows, gated.values);
    worker.scatter(gated.values, tile, gate.base.is.rows, hidden);
  });
  multiply(schedule, {hidden, gate.base.is.rows, 1}, {down}, {outputs});
}

void sum_transposed(const Schedule& schedule, const std::vector<Activations>& gradients, const std::vector<Weight>& weights,
                    float* result) {
  const int columns = weights[0].base.is.columns, spans = (columns + kSpan - 1) / kSpan;
  schedule.clear_skipped(result, columns);
  run_in_parallel(int64_t{spans} * schedule.batches.size(), [&](WorkQueue& queue) {
    void* const scratch = thread_scratch<char>(loops().transposed_scratch_bytes);
    std::vector<GradientTerm> terms(weights.size());
    for (size_t i = 0; i < terms.size(); ++i) terms[i].matrices = &weights[i].base;
    queue.for_each([&](int64_t item) {
      const Schedule::Batch& batch = schedule.batches[item / spans];
      float* results[kGradientTokens];
      for (int t = 0; t < batch.count; ++t) {
        const int64_t a = schedule.order[batch.first + t];
        results[t] = result + a * columns;
        for (size_t i = 0; i < terms.size(); ++i) terms[i].gradients[t] = gradients[i].of(a);
      }
      loops().multiply_transposed(terms.data(), terms.size(), batch.expert, item % spans, batch.count, results, scratch);
    });
  });
}

void sum_outer_products(const Schedule& schedule, Activations gradients, Activations x, float* result) {
  // The wider of the two fills the vectors, which matters for an adapter's factors.
  const bool swapped = gradients.width > x.width;
  const Activations left = swapped ? x : gradients, right = swapped ? gradients : x;
  const int64_t left_step = swapped ? 1 : x.width, right_step = swapped ? x.width : 1;
  const int strips = (right.width + kStripColumns - 1) / kStripColumns;
  run_in_parallel(int64_t{strips} * (schedule.starts.size() - 1), [&](WorkQueue& queue) {
    float* const sums = thread_scratch<float>(size_t(left.width) * kStripColumns);
    queue.for_each([&](int64_t item) {
      const int64_t expert = item / strips, end = schedule.starts[expert + 1];
      const int column = item % strips * kStripColumns, width = std::min(kStripColumns, right.width - column);
      std::fill_n(sums, size_t(left.width) * kStripColumns, 0.0f);
      for (int64_t first = schedule.starts[expert]; first < end; first += kBatchTokens) {
        TokenBatch lefts{int(std::min<int64_t>(kBatchTokens, end - first)), {}, nullptr}, rights = lefts;
        for (int t = 0; t < lefts.count; ++t) {
          const int64_t a = schedule.order[first + t];
          lefts.rows[t] = left.of(a), rights.rows[t] = right.of(a) + column;
        }
        loops().add_outer_products(lefts, left.width, rights, width, sums);
      }
      float* const to = result + expert * left.width * right.width + column * right_step;
      for (int64_t r = 0; r < left.width; ++r) {
        for (int c = 0; c < width; ++c) to[r * left_step + c * right_step] = sums[r * kStripColumns + c];
      }
    });
  });
}

void combine(const float* rows, const float* weights, int64_t tokens, int per_token, int columns, float* result) {
  for_each_row(tokens, per_token * columns, [&](int64_t t) {
    loops().weighted_sum(rows + t * per_token * columns, weights + t * per_token, per_token, columns, result + t * columns);
  });
}

}  // namespace moejax
