// The kernels that Python calls on NumPy's arrays, outside any XLA program. native/on_host.py has their other half.
#include <algorithm>

#include "export.h"
#include "product.h"

namespace moejax {

// This runs on the calling thread alone.
MOEJAX_EXPORT void moejax_repack(const Repacking& job, const uint8_t* file_bytes, uint32_t* tiles, int64_t matrices, int64_t rows) {
  const int64_t spans = (job.row_bytes + job.span_bytes - 1) / job.span_bytes;
  for (int64_t matrix = 0; matrix < matrices; ++matrix, file_bytes += rows * job.row_bytes) {
    for (int64_t first = 0; first < rows; first += kTileRows, tiles += spans * job.span_words * kTileRows) {
      loops().repack_tile(job, file_bytes + first * job.row_bytes, std::min<int64_t>(kTileRows, rows - first), tiles);
    }
  }
}

struct HostProduct {
  const float* x;
  const int32_t *ids, *descriptions;
  const void* values[3];  // of each weight
  float* results[3];
  int64_t assignments, width, sharing, description_words;

  Activations activations() const { return {x, int(width), int(sharing)}; }

  std::vector<Weight> weights() const {
    return read_weights(descriptions, descriptions + description_words, [next = values]() mutable { return *next++; });
  }

  // The rows of an assignment without an expert are left alone, so that several calls can share out the experts.
  Schedule schedule(const Weight& weight, int most_in_a_batch = kBatchTokens) const {
    Schedule own(ids, assignments, weight.base.is.experts, most_in_a_batch);
    own.skipped.clear();
    return own;
  }
};

MOEJAX_EXPORT void moejax_host_matmul(const HostProduct& job) {
  const std::vector<Weight> weights = job.weights();
  multiply(job.schedule(weights[0]), job.activations(), weights, {job.results, job.results + weights.size()});
}

MOEJAX_EXPORT void moejax_host_input_gradient(const HostProduct& job) {
  const std::vector<Weight> weights = job.weights();
  sum_transposed(job.schedule(weights[0], kGradientTokens), {job.activations()}, weights, job.results[0]);
}

MOEJAX_EXPORT void moejax_host_experts(const HostProduct& job) {
  const std::vector<Weight> weights = job.weights();
  apply_experts(job.schedule(weights[0]), job.activations(), weights, job.results[0], job.results[1]);
}

MOEJAX_EXPORT void moejax_host_combine(const float* rows, const float* weights, float* result, int64_t tokens, int64_t per_token,
                                       int64_t columns) {
  combine(rows, weights, tokens, per_token, columns, result);
}

}  // namespace moejax
