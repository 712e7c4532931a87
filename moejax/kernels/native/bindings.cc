// The XLA foreign-function handlers. Python has checked the shapes; values that index memory are checked here.
#include <algorithm>
#include <cstring>
#include <limits>
#include <vector>

#include "attention.h"
#include "delta_rule.h"
#include "product.h"
#include "scratch.h"

#pragma GCC visibility push(default)
#include "xla/ffi/api/ffi.h"

namespace moejax {
namespace {

namespace ffi = xla::ffi;
using FloatBuffer = ffi::Buffer<ffi::F32>;
using IntBuffer = ffi::Buffer<ffi::S32>;
using Descriptions = ffi::Span<const int32_t>;

// XLA maps a program's temporaries anew for each call.
float* fresh(FloatBuffer& buffer) {
  prefer_huge_pages(buffer.untyped_data(), buffer.size_bytes());
  return buffer.typed_data();
}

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
  for (size_t i = 0; i < weights.size(); ++i) results.push_back(fresh(**outputs.get<FloatBuffer>(i)));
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

ffi::Error experts(FloatBuffer x, IntBuffer ids, FloatBuffer shares, ffi::RemainingArgs buffers,
                   ffi::Result<FloatBuffer> result, Descriptions descriptions) {
  const std::vector<Matrices> weights = read_weights(descriptions, buffers);
  const Matrices &gate = weights[0], &up = weights[1], &down = weights[2];
  if (ffi::Error error = check_ids(ids, gate.is.experts); error.failure()) return error;
  const int per_token = ids.dimensions().back();
  const Schedule schedule(ids.typed_data(), ids.element_count(), gate.is.experts);
  const Scratch scratch(ids.element_count() * (down.is.rows + gate.is.rows));
  if (!scratch.data()) return {ffi::ErrorCode::kResourceExhausted, "there is no memory for the experts' outputs"};
  float *const unweighted = scratch.data(), *const hidden = unweighted + ids.element_count() * down.is.rows;
  multiply_gated(schedule, {x.typed_data(), per_token}, gate, up, hidden);
  multiply(schedule, {hidden, 1}, {down}, {unweighted});
  combine(unweighted, shares.typed_data(), ids.element_count() / per_token, per_token, down.is.rows, result->typed_data());
  return ffi::Error::Success();
}

// None if any does not fit.
std::vector<Row> read_rows(const IntBuffer& starts, const IntBuffer& stops, const IntBuffer& slots,
                           const ffi::RemainingArgs& packed, int tokens, int64_t slot_count, int64_t capacity) {
  const int32_t* firsts = packed.empty() ? nullptr : packed.get<IntBuffer>(0)->typed_data();
  std::vector<Row> rows;
  for (int64_t b = 0; b < int64_t(starts.element_count()); ++b) {
    const int start = starts.typed_data()[b], stop = stops.typed_data()[b], slot = slots.typed_data()[b];
    if (start < 0 || stop < start || stop - start > tokens || stop > capacity || slot < 0 || slot >= slot_count) return {};
    rows.push_back({b * tokens, start, stop - start, slot, firsts ? firsts + b * tokens : nullptr});
  }
  return rows;
}

ffi::Error no_room() { return ffi::Error::InvalidArgument("the tokens do not fit in the cache"); }

// The cache's results alias its arguments, here and below.
ffi::Error attention(FloatBuffer queries, FloatBuffer new_keys, FloatBuffer new_values, ffi::AnyBuffer, ffi::AnyBuffer,
                     IntBuffer starts, IntBuffer stops, IntBuffer slots, ffi::RemainingArgs packed,
                     ffi::Result<FloatBuffer> results, ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values,
                     float scale) {
  const auto query_shape = queries.dimensions().last(3), cache_shape = keys->dimensions().last(3);
  const int tokens = query_shape[0];
  const int64_t slot_count = keys->dimensions()[0];
  const std::vector<Row> rows = read_rows(starts, stops, slots, packed, tokens, slot_count, cache_shape[1]);
  if (rows.empty()) return no_room();
  std::vector<Sequence> sequences;
  for (const Row& row : rows) {
    const int64_t query_at = row.first_token * query_shape[1] * cache_shape[2];
    const int64_t key_at = row.first_token * cache_shape[0] * cache_shape[2];
    const int64_t cache_at = row.slot * (keys->size_bytes() / slot_count);
    sequences.push_back({queries.typed_data() + query_at, new_keys.typed_data() + key_at, new_values.typed_data() + key_at,
                         static_cast<char*>(keys->untyped_data()) + cache_at,
                         static_cast<char*>(values->untyped_data()) + cache_at, results->typed_data() + query_at,
                         keys->element_type() == ffi::F32 ? Storage::kFloat32 : Storage::kBfloat16, tokens, row.live,
                         row.start, int(cache_shape[1]), int(query_shape[1]), int(cache_shape[0]), int(cache_shape[2]), scale,
                         row.firsts});
  }
  append_and_attend(sequences);
  return ffi::Error::Success();
}

ffi::Error delta_rule(FloatBuffer channels, FloatBuffer log_decays, FloatBuffer strengths, FloatBuffer filters, FloatBuffer,
                      FloatBuffer, IntBuffer starts, IntBuffer stops, IntBuffer slots, ffi::RemainingArgs packed,
                      ffi::Result<FloatBuffer> results, ffi::Result<FloatBuffer> memory, ffi::Result<FloatBuffer> recent,
                      bool alternate) {
  const auto shape = memory->dimensions();
  const int tokens = channels.dimensions()[1];
  const std::vector<Row> rows = read_rows(starts, stops, slots, packed, tokens, shape[0], std::numeric_limits<int>::max());
  if (rows.empty()) return no_room();
  apply_delta_rule({channels.typed_data(), log_decays.typed_data(), strengths.typed_data(), filters.typed_data(),
                    memory->typed_data(), recent->typed_data(), fresh(*results), tokens, int(shape[1]), int(shape[2]),
                    int(shape[3]), int(shape[4]), int(filters.dimensions()[0]), alternate},
                   rows);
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
        .Ret<FloatBuffer>().Attr<Descriptions>("descriptions"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_attention, attention,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
        .Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<float>("scale"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_delta_rule, delta_rule,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>()
        .Arg<FloatBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Ret<FloatBuffer>().Ret<FloatBuffer>().Attr<bool>("alternate"));

}  // namespace moejax

#pragma GCC visibility pop
