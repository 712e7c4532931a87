// The light operations of kernels/formulas.py. No operand is empty.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "handlers.h"
#include "loops.h"
#include "thread_pool.h"

namespace moejax {
namespace {

// Calls `visit(row, width)` for the rows along an array's last axis.
template <typename Visit>
ffi::Error by_row(const FloatBuffer& like, Visit visit) {
  const int64_t width = like.dimensions().back();
  for_each_row(like.element_count() / width, width, [&](int64_t row) { visit(row, width); });
  return ffi::Error::Success();
}

// The scale may have several rows, which those of x take in turn.
ffi::Error rms_norm(FloatBuffer x, FloatBuffer scale, FloatResult result, float epsilon) {
  return by_row(x, [&, to = fresh(*result), scales = int64_t(scale.element_count())](int64_t row, int64_t width) {
    loops().rms_norm(x.typed_data() + row * width, scale.typed_data() + row * width % scales, epsilon, width, to + row * width);
  });
}

ffi::Error rotate(FloatBuffer x, FloatBuffer cosines, FloatBuffer sines, FloatResult result) {
  const int64_t heads = x.dimensions().last(2)[0], pairs = cosines.dimensions().back();
  return by_row(x, [&, to = fresh(*result)](int64_t row, int64_t width) {
    const int64_t angles = row / heads * pairs;
    loops().rotate(x.typed_data() + row * width, cosines.typed_data() + angles, sines.typed_data() + angles, pairs, width, to + row * width);
  });
}

ffi::Error swiglu(FloatBuffer gates, FloatBuffer ups, FloatResult result) {
  return by_row(gates, [&, to = fresh(*result)](int64_t row, int64_t width) {
    loops().swiglu(gates.typed_data() + row * width, ups.typed_data() + row * width, width, to + row * width);
  });
}

ffi::Error swiglu_gradient(FloatBuffer gates, FloatBuffer ups, FloatBuffer shares, FloatBuffer d_results, FloatResult d_gates,
                           FloatResult d_ups, FloatResult d_shares) {
  return by_row(gates, [&, to_gates = fresh(*d_gates), to_ups = fresh(*d_ups)](int64_t row, int64_t width) {
    const int64_t at = row * width;
    d_shares->typed_data()[row] = loops().swiglu_gradient(gates.typed_data() + at, ups.typed_data() + at, shares.typed_data()[row],
                                                          d_results.typed_data() + at, width, to_gates + at, to_ups + at);
  });
}

ffi::Error weighted_sum(FloatBuffer rows, FloatBuffer weights, FloatResult result) {
  const int64_t count = weights.dimensions().back();
  return by_row(*result, [&, to = fresh(*result)](int64_t row, int64_t width) {
    loops().weighted_sum(rows.typed_data() + row * count * width, weights.typed_data() + row * count, count, width, to + row * width);
  });
}

ffi::Error softmax(FloatBuffer scores, FloatResult result) {
  return by_row(scores, [&, to = fresh(*result)](int64_t row, int64_t width) {
    const float total = loops().sum_odds(scores.typed_data() + row * width, width, to + row * width).total;
    for (int64_t c = 0; c < width; ++c) to[row * width + c] /= total;
  });
}

ffi::Error logsumexp(FloatBuffer scores, FloatResult result) {
  return by_row(scores, [&](int64_t row, int64_t width) {
    const SoftmaxSums sums = loops().sum_odds(scores.typed_data() + row * width, width, nullptr);
    result->typed_data()[row] = sums.peak + std::log(sums.total);
  });
}

// A score and its index as one integer. These rise as the score falls, and among equal scores with the index.
uint64_t ranked(float score, size_t index) {
  score += 0.0f;  // -0 ties with 0
  uint32_t bits;
  std::memcpy(&bits, &score, sizeof bits);
  return uint64_t(bits >> 31 ? bits : bits ^ 0x7fffffff) << 32 | index;
}

// A radix sort by the scores alone, which is stable. XLA's sort of a vocabulary takes longer than a step of the model.
const uint64_t* all_ranked(const float* scores, size_t width) {
  constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
  uint64_t *from = thread_scratch<uint64_t>(2 * width), *to = from + width;
  for (size_t i = 0; i < width; ++i) from[i] = ranked(scores[i], i);
  for (int shift = 32; shift < 64; shift += kDigitBits) {
    std::array<uint32_t, kDigits + 1> starts{};
    for (size_t i = 0; i < width; ++i) ++starts[(from[i] >> shift) % kDigits + 1];
    for (int digit = 1; digit < kDigits; ++digit) starts[digit] += starts[digit - 1];
    for (size_t i = 0; i < width; ++i) to[starts[(from[i] >> shift) % kDigits]++] = from[i];
    std::swap(from, to);
  }
  return from;
}

// Keeps a heap with the worst of the best so far on top. Nearly every score is passed over after one comparison.
const uint64_t* best_ranked(const float* scores, size_t width, size_t count) {
  uint64_t* heap = thread_scratch<uint64_t>(count);
  for (size_t i = 0; i < count; ++i) heap[i] = ranked(scores[i], i);
  std::make_heap(heap, heap + count);
  float worst = scores[uint32_t(heap[0])];
  for (size_t i = count; i < width; ++i) {
    if (scores[i] <= worst) continue;
    std::pop_heap(heap, heap + count);
    heap[count - 1] = ranked(scores[i], i);
    std::push_heap(heap, heap + count);
    worst = scores[uint32_t(heap[0])];
  }
  std::sort_heap(heap, heap + count);
  return heap;
}

ffi::Error highest(FloatBuffer scores, ffi::Result<IntBuffer> indices) {
  const size_t width = scores.element_count(), count = indices->element_count();
  const uint64_t* best = count < width ? best_ranked(scores.typed_data(), width, count) : all_ranked(scores.typed_data(), width);
  for (size_t i = 0; i < count; ++i) indices->typed_data()[i] = int32_t(uint32_t(best[i]));
  return ffi::Error::Success();
}

// The result is the array's own memory.
ffi::Error copy_row(ffi::AnyBuffer array, IntBuffer source, IntBuffer target, ffi::Result<ffi::AnyBuffer> result) {
  const int64_t rows = array.dimensions()[0], from = *source.typed_data(), to = *target.typed_data();
  if (std::min(from, to) < 0 || std::max(from, to) >= rows) return ffi::Error::InvalidArgument("a row is outside the array");
  const size_t bytes = array.size_bytes() / rows;
  char* const data = static_cast<char*>(result->untyped_data());
  if (bytes) std::memmove(data + to * bytes, data + from * bytes, bytes);
  return ffi::Error::Success();
}

auto one_array() { return ffi::Ffi::Bind().Arg<FloatBuffer>(); }
auto two_arrays() { return one_array().Arg<FloatBuffer>(); }

}  // namespace

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_rms_norm, rms_norm, two_arrays().Ret<FloatBuffer>().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_rotate, rotate, two_arrays().Arg<FloatBuffer>().Ret<FloatBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_swiglu, swiglu, two_arrays().Ret<FloatBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_swiglu_gradient, swiglu_gradient,
                              two_arrays().Arg<FloatBuffer>().Arg<FloatBuffer>().Ret<FloatBuffer>().Ret<FloatBuffer>().Ret<FloatBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_weighted_sum, weighted_sum, two_arrays().Ret<FloatBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_softmax, softmax, one_array().Ret<FloatBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_logsumexp, logsumexp, one_array().Ret<FloatBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_highest, highest, one_array().Ret<IntBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(moejax_copy_row, copy_row,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().Ret<ffi::AnyBuffer>());
#pragma GCC visibility pop

}  // namespace moejax
