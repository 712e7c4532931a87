// Products of tokens with their experts' matrices, spread over the thread pool.
#pragma once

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
  Schedule(const int32_t* ids, int64_t assignments, int experts);

  // Zeroes the rows of the assignments that have no expert.
  void clear_skipped(float* result, int width) const;

  std::vector<int64_t> order, starts;  // of each expert in `order`, and then its end
  std::vector<int64_t> skipped;
  std::vector<Batch> batches;
};

// Assignment a reads row a / sharing.
struct Activations {
  const float* rows;
  int sharing;
};

// results[i][a] = weights[i][expert of a] times the activations of a.
void multiply(const Schedule&, Activations, const std::vector<Matrices>& weights, const std::vector<float*>& results);

// hidden[a] = silu(gate's product) * up's product.
void multiply_gated(const Schedule&, Activations, const Matrices& gate, const Matrices& up, float* hidden);

// result[a] = gradients[a] times the matrix of a's expert.
void multiply_transposed(const Schedule&, const float* gradients, const Matrices&, float* result);

// result[e] = the sum, over the assignments of expert e, of the outer product of gradient and activations.
void sum_outer_products(const Schedule&, const float* gradients, int rows, Activations, int columns, float* result);

// result[t] = sum over j of weights[t][j] * rows[t][j].
void combine(const float* rows, const float* weights, int64_t tokens, int per_token, int columns, float* result);

}  // namespace moejax
