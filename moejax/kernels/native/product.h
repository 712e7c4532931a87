// Products of tokens with their experts' matrices, spread over the thread pool.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "loops.h"

namespace moejax {

constexpr int32_t kNoExpert = -1;  // NO_EXPERT in tiles.py

// Assignments (a token and one of its experts) sorted by expert and cut into batches.
struct Schedule {
  struct Batch {
    int expert, count;
    int64_t first;  // in `order`
  };

  // Ids must be in range.
  Schedule(const int32_t* ids, int64_t assignments, int experts, int most_in_a_batch = kBatchTokens);

  // Zeroes the rows of the assignments that have no expert.
  void clear_skipped(float* result, int width) const;

  std::vector<int64_t> order, starts;  // of each expert in `order`, and then its end
  std::vector<int64_t> skipped;
  std::vector<Batch> batches;
};

// Activations, or their gradients. Each row is shared by `sharing` assignments.
struct Activations {
  const float* rows;
  int width, sharing;

  const float* of(int64_t assignment) const { return rows + assignment / sharing * width; }
};

// LowRank in quant/adapted.py.
struct Update {
  Matrices a, b;
  float scale;
};

struct Weight {
  Matrices base;
  std::optional<Update> update;
};

// Undoes `describe_all` in native/weights.py. `next_values` gives the weights' arrays in turn.
std::vector<Weight> read_weights(const int32_t* descriptions, const int32_t* end, const std::function<const void*()>& next_values);

// results[i][a] = weights[i][expert of a] times the activations of a.
void multiply(const Schedule&, Activations, const std::vector<Weight>& weights, const std::vector<float*>& results);

// For gate, up and down: hidden[a] = silu(gate's product) * up's product, and outputs[a] = down's product with that.
void apply_experts(const Schedule&, Activations, const std::vector<Weight>& weights, float* hidden, float* outputs);

// result[a] = the sum over i of gradients[i][a] times weights[i][expert of a]. They have no updates.
void sum_transposed(const Schedule&, const std::vector<Activations>& gradients, const std::vector<Weight>& weights, float* result);

// result[e] = the sum, over the assignments of expert e, of the outer product of gradient and activations.
void sum_outer_products(const Schedule&, Activations gradients, Activations, float* result);

// result[t] = sum over j of weights[t][j] * rows[t][j].
void combine(const float* rows, const float* weights, int64_t tokens, int per_token, int columns, float* result);

}  // namespace moejax
