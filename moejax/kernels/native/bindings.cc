// The XLA foreign-function handlers. Python has checked the shapes; values that index memory are checked here.
#include <algorithm>
#include <cstring>
#include <vector>

#include "attention.h"
#include "product.h"

#pragma GCC visibility push(default)
#include "xla/ffi/api/ffi.h"

namespace moejax {
namespace {

namespace ffi = xla::ffi;
using FloatBuffer = ffi::Buffer<ffi::F32>;
using IntBuffer = ffi::Buffer<ffi::S32>;
using Descriptions = ffi::Span<const int32_t>;

// A codebook follows its description.
std::vector<Matrices> read_weights(Descriptions descriptions, const ffi::RemainingArgs& buffers) {
  std::vector<Matrices> weights;
  for (const int32_t* at = descriptions.begin(); at < descriptions.end();) {
    Matrices& matrices = weights.emplace_back();
    std::memcpy(&matrices.is, at, sizeof(Description));
    at += sizeof(Description) / sizeof(int32_t);
    matrices.codebook = reinterpret_cast<const uint32_t*>(at);
    at += matrices.is.codebook_words;
    matrices.values = buffers.get<ffi::AnyBuffer>(weights.size() - 1)->untyped_data();
  }
  return weights;
}

ffi::Error check_ids(const IntBuffer& ids, int experts) {
  const bool valid = std::all_of(ids.typed_data(), ids.typed_data() + ids.element_count(),
                                 [&](int32_t id) { return id >= kNoExpert && id < experts; });
  return valid ? ffi::Error::Success() : ffi::Error::InvalidArgument("an expert id is out of range");
}

ffi::Error matmul(FloatBuffer x, IntBuffer ids, ffi::RemainingArgs buffers, ffi::RemainingRets outputs,
                  Descriptions descriptions) {
  const std::vector<Matrices> weights = read_weights(descriptions, buffers);
  const Description& is = weights[0].is;
  if (ffi::Error error = check_ids(ids, is.experts); error.failure()) return error;
  std::vector<float*> results;
  for (size_t i = 0; i < weights.size(); ++i) results.push_back((*outputs.get<FloatBuffer>(i))->typed_data());
  const int sharing = ids.element_count() * is.columns / x.element_count();
  multiply(Schedule(ids.typed_data(), ids.element_count(), is.experts), {x.typed_data(), sharing}, weights, results);
  return ffi::Error::Success();
}

ffi::Error input_gradient(FloatBuffer gradients, IntBuffer ids, ffi::RemainingArgs buffers, ffi::Result<FloatBuffer> result,
                          Descriptions descriptions) {
  const Matrices matrices = read_weights(descriptions, buffers)[0];
  if (ffi::Error error = check_ids(ids, matrices.is.experts); error.failure()) return error;
  const Schedule schedule(ids.typed_data(), ids.element_count(), matrices.is.experts);
  multiply_transposed(schedule, gradients.typed_data(), matrices, result->typed_data());
  return ffi::Error::Success();
}

ffi::Error weight_gradient(FloatBuffer x, FloatBuffer gradients, IntBuffer ids, ffi::Result<FloatBuffer> result) {
  const auto shape = result->dimensions();
  if (ffi::Error error = check_ids(ids, shape[0]); error.failure()) return error;
  const int sharing = ids.element_count() * shape[2] / x.element_count();
  sum_outer_products(Schedule(ids.typed_data(), ids.element_count(), shape[0]), gradients.typed_data(), shape[1],
                     {x.typed_data(), sharing}, shape[2], result->typed_data());
  return ffi::Error::Success();
}

// `hidden` and `unweighted` are scratch, which XLA plans along with its own buffers.
ffi::Error experts(FloatBuffer x, IntBuffer ids, FloatBuffer shares, ffi::RemainingArgs buffers,
                   ffi::Result<FloatBuffer> result, ffi::Result<FloatBuffer> hidden, ffi::Result<FloatBuffer> unweighted,
                   Descriptions descriptions) {
  const std::vector<Matrices> weights = read_weights(descriptions, buffers);
  const Matrices &gate = weights[0], &up = weights[1], &down = weights[2];
  if (ffi::Error error = check_ids(ids, gate.is.experts); error.failure()) return error;
  const int per_token = ids.dimensions().back();
  const Schedule schedule(ids.typed_data(), ids.element_count(), gate.is.experts);
  multiply_gated(schedule, {x.typed_data(), per_token}, gate, up, hidden->typed_data());
  multiply(schedule, {hidden->typed_data(), 1}, {down}, {unweighted->typed_data()});
  combine(unweighted->typed_data(), shares.typed_data(), ids.element_count() / per_token, per_token, down.is.rows,
          result->typed_data());
  return ffi::Error::Success();
}

// The cache's results alias its arguments.
ffi::Error attention(FloatBuffer queries, FloatBuffer new_keys, FloatBuffer new_values, ffi::AnyBuffer, ffi::AnyBuffer,
                     IntBuffer starts, IntBuffer stops, IntBuffer slots, ffi::RemainingArgs packed,
                     ffi::Result<FloatBuffer> results, ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values,
                     float scale) {
  const int32_t* firsts = packed.empty() ? nullptr : packed.get<IntBuffer>(0)->typed_data();
  const auto query_shape = queries.dimensions().last(3), cache_shape = keys->dimensions().last(3);
  const int tokens = query_shape[0];
  const int64_t rows = starts.element_count(), slot_count = keys->dimensions()[0];
  std::vector<Sequence> sequences;
  for (int64_t b = 0; b < rows; ++b) {
    const int start = starts.typed_data()[b], stop = stops.typed_data()[b], slot = slots.typed_data()[b];
    if (start < 0 || stop < start || stop - start > tokens || stop > cache_shape[1] || slot < 0 || slot >= slot_count) {
      return ffi::Error::InvalidArgument("the tokens do not fit in the cache");
    }
    const int64_t query_at = b * (queries.element_count() / rows), key_at = b * (new_keys.element_count() / rows);
    const int64_t cache_at = slot * (keys->size_bytes() / slot_count);
    sequences.push_back({queries.typed_data() + query_at, new_keys.typed_data() + key_at, new_values.typed_data() + key_at,
                         static_cast<char*>(keys->untyped_data()) + cache_at,
                         static_cast<char*>(values->untyped_data()) + cache_at, results->typed_data() + query_at,
                         keys->element_type() == ffi::F32 ? Storage::kFloat32 : Storage::kBfloat16, tokens, stop - start,
                         start, int(cache_shape[1]), int(query_shape[1]), int(cache_shape[0]), int(cache_shape[2]), scale,
                         firsts ? firsts + b * tokens : nullptr});
  }
  append_and_attend(sequences);
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_matmul, matmul,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<IntBuffer>().RemainingArgs().RemainingRets().Attr<Descriptions>("descriptions"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_input_gradient, input_gradient,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<IntBuffer>().RemainingArgs().Ret<FloatBuffer>().Attr<Descriptions>("descriptions"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_weight_gradient, weight_gradient,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<IntBuffer>().Ret<FloatBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_experts, experts,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<IntBuffer>().Arg<FloatBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Ret<FloatBuffer>().Ret<FloatBuffer>().Attr<Descriptions>("descriptions"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_attention, attention,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
        .Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<float>("scale"));

}  // namespace moejax

#pragma GCC visibility pop
