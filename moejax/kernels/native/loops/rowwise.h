// The light operations of kernels/formulas.py, each on one row. XLA would order their sums by the batch's shape.
#pragma once

#include "../loops.h"
#include "vector.h"

namespace moejax {
namespace {

void rms_norm(const float* x, const float* scale, float epsilon, int width, float* result) {
  Floats squares{};
  for (int c = 0; c < width; c += kLanes) {
    const Floats values = load_first<Floats>(x + c, width - c);
    squares += values * values;
  }
  const float inverse = 1 / __builtin_sqrtf(reduce<float>(squares, kAdd) / width + epsilon);
  for (int c = 0; c < width; c += kLanes) {
    store_first(result + c, load_first<Floats>(x + c, width - c) * inverse * load_first<Floats>(scale + c, width - c), width - c);
  }
}

void rotate(const float* x, const float* cosines, const float* sines, int pairs, int width, float* result) {
  for (int c = 0; c < pairs; c += kLanes) {
    const int count = pairs - c;
    const Floats first = load_first<Floats>(x + c, count), second = load_first<Floats>(x + pairs + c, count);
    const Floats cosine = load_first<Floats>(cosines + c, count), sine = load_first<Floats>(sines + c, count);
    store_first(result + c, first * cosine - second * sine, count);
    store_first(result + pairs + c, second * cosine + first * sine, count);
  }
  if (width > 2 * pairs) __builtin_memcpy(result + 2 * pairs, x + 2 * pairs, sizeof(float) * (width - 2 * pairs));
}

void swiglu(const float* gates, const float* ups, int width, float* result) {
  for (int c = 0; c < width; c += kLanes) {
    const Floats gate = load_first<Floats>(gates + c, width - c);
    store_first(result + c, gate / (1 + exponential(-gate)) * load_first<Floats>(ups + c, width - c), width - c);
  }
}

// The gradients of share * swiglu(gates, ups). That of the share is returned.
float swiglu_gradient(const float* gates, const float* ups, float share, const float* d_results, int width, float* d_gates, float* d_ups) {
  Floats d_shares{};
  for (int c = 0; c < width; c += kLanes) {
    const int count = width - c;
    const Floats gate = load_first<Floats>(gates + c, count), up = load_first<Floats>(ups + c, count);
    const Floats d_result = load_first<Floats>(d_results + c, count), sigmoid = 1 / (1 + exponential(-gate)), silu = gate * sigmoid;
    d_shares += d_result * silu * up;
    store_first(d_gates + c, d_result * share * up * (sigmoid + silu * (1 - sigmoid)), count);
    store_first(d_ups + c, d_result * share * silu, count);
  }
  return reduce<float>(d_shares, kAdd);
}

void weighted_sum(const float* rows, const float* weights, int count, int width, float* result) {
  for (int c = 0; c < width; c += kLanes) {
    Floats sum{};
    for (int64_t r = 0; r < count; ++r) sum += weights[r] * load_first<Floats>(rows + r * width + c, width - c);
    store_first(result + c, sum, width - c);
  }
}

// Past the row's end, scores that no softmax gives a share.
ALWAYS_INLINE Floats load_scores(const float* scores, int count) {
  return count >= kLanes ? load<Floats>(scores) : kLaneNumbers < count ? load_first<Floats>(scores, count) : splat(-__builtin_inff());
}

// Each score's odds beside the largest are written to `odds`, unless that is null.
SoftmaxSums sum_odds(const float* scores, int width, float* odds) {
  Floats peaks = splat(-__FLT_MAX__), totals{};  // finite, so that a row with no finite score has the total 0
  for (int c = 0; c < width; c += kLanes) peaks = larger(peaks, load_scores(scores + c, width - c));
  const float peak = reduce<float>(peaks, kLarger);
  for (int c = 0; c < width; c += kLanes) {
    const Floats own = exponential(load_scores(scores + c, width - c) - peak);
    if (odds) store_first(odds + c, own, width - c);
    totals += own;
  }
  return {peak, reduce<float>(totals, kAdd)};
}

}  // namespace
}  // namespace moejax
