#include "product.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "thread_pool.h"

namespace moejax {

Schedule::Schedule(const int32_t* ids, int64_t assignments, int experts) : order(assignments), starts(experts + 1) {
  for (int64_t a = 0; a < assignments; ++a) {
    if (ids[a] == kNoExpert) skipped.push_back(a);
    else ++starts[ids[a] + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int expert = 0; expert < experts; ++expert) {
    // Equal batches: unpacking costs the same for one token as for a full batch.
    int64_t first = starts[expert], left = starts[expert + 1] - first;
    for (int64_t pieces = (left + kBatchTokens - 1) / kBatchTokens; pieces > 0; --pieces) {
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

int tiles_of(const Matrices& matrices) { return (matrices.is.rows + kTileRows - 1) / kTileRows; }

// One thread's current batch, rounded to 8 bits when packed weights first need it.
class Worker {
 public:
  Worker(const Schedule& schedule, Activations x) : schedule_(schedule), x_(x) {}

  void multiply_tile(const Schedule::Batch& batch, const Matrices& matrices, int tile, float* sums) {
    const int columns = matrices.is.columns;
    if (&batch != batch_) {
      const auto row_of = [&](int t) { return x_.rows + schedule_.order[batch.first + t] / x_.sharing * columns; };
      // In decoding, every expert reads the same token.
      rounded_ = rounded_ && batch.count == 1 && tokens_.count == 1 && tokens_.rows[0] == row_of(0);
      batch_ = &batch;
      tokens_.count = batch.count;
      tokens_.experts_skipped = batch_ == &schedule_.batches.back() ? 0 : batch_[1].expert - batch.expert - 1;
      for (int t = 0; t < batch.count; ++t) tokens_.rows[t] = row_of(t);
    }
    if (matrices.is.storage == Storage::kPacked && matrices.is.coding != Coding::kFloat8 && !rounded_) {
      thread_local std::vector<ActivationBlock> blocks;
      blocks.resize(std::max(blocks.size(), size_t(batch.count) * (columns + kSpan) / kBlock));
      tokens_.blocks = blocks.data();
      loops_.round_activations(tokens_, columns);
      rounded_ = true;
    }
    loops_.multiply_tile(matrices, batch.expert, tile, tokens_, sums);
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
  const Loops& loops_ = loops();
  const Schedule& schedule_;
  const Activations x_;
  const Schedule::Batch* batch_ = nullptr;
  TokenBatch tokens_;
  bool rounded_ = false;
};

struct alignas(64) TileSums {
  float values[kBatchTokens * kTileRows];
};

template <typename Visit>
void for_each_tile(const Schedule& schedule, Activations x, int tiles, Visit visit) {
  run_in_parallel(int64_t{tiles} * schedule.batches.size(), [&](WorkQueue& queue) {
    Worker worker(schedule, x);
    queue.for_each([&](int64_t item) { visit(worker, schedule.batches[item / tiles], int(item % tiles)); });
  });
}

}  // namespace

void multiply(const Schedule& schedule, Activations x, const std::vector<Matrices>& weights,
              const std::vector<float*>& results) {
  int tiles = 0;
  for (size_t which = 0; which < weights.size(); ++which) {
    tiles += tiles_of(weights[which]);
    schedule.clear_skipped(results[which], weights[which].is.rows);
  }
  for_each_tile(schedule, x, tiles, [&](Worker& worker, const Schedule::Batch& batch, int tile) {
    size_t which = 0;
    while (tile >= tiles_of(weights[which])) tile -= tiles_of(weights[which++]);
    TileSums sums;
    worker.multiply_tile(batch, weights[which], tile, sums.values);
    worker.scatter(sums.values, tile, weights[which].is.rows, results[which]);
  });
}

void multiply_gated(const Schedule& schedule, Activations x, const Matrices& gate, const Matrices& up, float* hidden) {
  for_each_tile(schedule, x, tiles_of(gate), [&](Worker& worker, const Schedule::Batch& batch, int tile) {
    TileSums gated, linear;
    worker.multiply_tile(batch, gate, tile, gated.values);
    worker.multiply_tile(batch, up, tile, linear.values);
    loops().swiglu(gated.values, linear.values, batch.count * kTileRows);
    worker.scatter(gated.values, tile, gate.is.rows, hidden);
  });
}

void multiply_transposed(const Schedule& schedule, const float* gradients, const Matrices& matrices, float* result) {
  const Description& is = matrices.is;
  const int spans = (is.columns + kSpan - 1) / kSpan;
  schedule.clear_skipped(result, is.columns);
  run_in_parallel(int64_t{spans} * schedule.batches.size(), [&](WorkQueue& queue) {
    queue.for_each([&](int64_t item) {
      const Schedule::Batch& batch = schedule.batches[item / spans];
      TokenBatch tokens{batch.count, {}, nullptr};
      float* results[kBatchTokens];
      for (int t = 0; t < batch.count; ++t) {
        const int64_t a = schedule.order[batch.first + t];
        tokens.rows[t] = gradients + a * is.rows, results[t] = result + a * is.columns;
      }
      loops().multiply_transposed(matrices, batch.expert, item % spans, tokens, results);
    });
  });
}

void sum_outer_products(const Schedule& schedule, const float* gradients, int rows, Activations x, int columns,
                        float* result) {
  const int strips = (columns + kTileRows - 1) / kTileRows;
  run_in_parallel(int64_t{strips} * (schedule.starts.size() - 1), [&](WorkQueue& queue) {
    std::vector<float> sums;
    queue.for_each([&](int64_t item) {
      const int64_t expert = item / strips, end = schedule.starts[expert + 1];
      const int column = item % strips * kTileRows, width = std::min(kTileRows, columns - column);
      sums.assign(size_t(rows) * kTileRows, 0.0f);
      for (int64_t first = schedule.starts[expert]; first < end; first += kBatchTokens) {
        TokenBatch left{int(std::min<int64_t>(kBatchTokens, end - first)), {}, nullptr}, right = left;
        for (int t = 0; t < left.count; ++t) {
          const int64_t a = schedule.order[first + t];
          left.rows[t] = gradients + a * rows, right.rows[t] = x.rows + a / x.sharing * columns + column;
        }
        loops().add_outer_products(left, rows, right, width, sums.data());
      }
      for (int r = 0; r < rows; ++r) std::copy_n(&sums[r * kTileRows], width, result + (expert * rows + r) * columns + column);
    });
  });
}

void combine(const float* rows, const float* weights, int64_t tokens, int per_token, int columns, float* result) {
  run_in_parallel(tokens, [&](WorkQueue& queue) {
    queue.for_each([&](int64_t t) {
      loops().weighted_sum(rows + t * per_token * columns, weights + t * per_token, per_token, columns, result + t * columns);
    });
  });
}

}  // namespace moejax
