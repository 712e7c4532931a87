// The handlers that multiply by weights.
#include <algorithm>
#include <vector>

#include "handlers.h"
#include "product.h"

namespace moejax {
namespace {

using Descriptions = ffi::Span<const int32_t>;

// The weights' buffers start at `next`.
std::vector<Weight> read_weights(Descriptions descriptions, const ffi::RemainingArgs& buffers, size_t next = 0) {
  return moejax::read_weights(descriptions.begin(), descriptions.end(), [&] { return buffers.get<ffi::AnyBuffer>(next++)->untyped_data(); });
}

ffi::Error check_ids(const IntBuffer& ids, int experts) {
  const bool valid = std::all_of(ids.typed_data(), ids.typed_data() + ids.element_count(),
                                 [&](int32_t id) { return id >= kNoExpert && id < experts; });
  return valid ? ffi::Error::Success() : ffi::Error::InvalidArgument("an expert id is out of range");
}

// With a row for each token, or for each assignment.
Activations activations(const FloatBuffer& x, const IntBuffer& ids) {
  const int width = x.dimensions().back();
  return {x.typed_data(), width, int(ids.element_count() * width / x.element_count())};
}

ffi::Error matmul(FloatBuffer x, IntBuffer ids, ffi::RemainingArgs buffers, ffi::RemainingRets outputs, Descriptions descriptions) {
  const std::vector<Weight> weights = read_weights(descriptions, buffers);
  const int experts = weights[0].base.is.experts;
  if (ffi::Error error = check_ids(ids, experts); error.failure()) return error;
  std::vector<float*> results;
  for (size_t i = 0; i < weights.size(); ++i) results.push_back(fresh(**outputs.get<FloatBuffer>(i)));
  multiply(Schedule(ids.typed_data(), ids.element_count(), experts), activations(x, ids), weights, results);
  return ffi::Error::Success();
}

// The operands are some gradients, and then as many weights.
ffi::Error input_gradient(IntBuffer ids, ffi::RemainingArgs operands, FloatResult result, Descriptions descriptions) {
  const std::vector<Weight> weights = read_weights(descriptions, operands, operands.size() / 2);
  const int experts = weights[0].base.is.experts;
  if (ffi::Error error = check_ids(ids, experts); error.failure()) return error;
  std::vector<Activations> gradients;
  for (size_t i = 0; i < weights.size(); ++i) gradients.push_back(activations(*operands.get<FloatBuffer>(i), ids));
  sum_transposed(Schedule(ids.typed_data(), ids.element_count(), experts, kGradientTokens), gradients, weights, fresh(*result));
  return ffi::Error::Success();
}

ffi::Error weight_gradient(FloatBuffer x, FloatBuffer gradients, IntBuffer ids, FloatResult result) {
  const int experts = result->dimensions()[0];
  if (ffi::Error error = check_ids(ids, experts); error.failure()) return error;
  sum_outer_products(Schedule(ids.typed_data(), ids.element_count(), experts), activations(gradients, ids), activations(x, ids),
                     fresh(*result));
  return ffi::Error::Success();
}

ffi::Error experts(FloatBuffer x, IntBuffer ids, FloatBuffer shares, ffi::RemainingArgs buffers, FloatResult result,
                   Descriptions descriptions) {
  const std::vector<Weight> weights = read_weights(descriptions, buffers);
  const Description& is = weights[0].base.is;
  if (ffi::Error error = check_ids(ids, is.experts); error.failure()) return error;
  const int per_token = ids.dimensions().back();
  const Schedule schedule(ids.typed_data(), ids.element_count(), is.experts);
  const Scratch scratch(ids.element_count() * (is.columns + is.rows));
  if (!scratch.data()) return {ffi::ErrorCode::kResourceExhausted, "there is no memory for the experts' outputs"};
  float *const unweighted = scratch.data(), *const hidden = unweighted + ids.element_count() * is.columns;
  apply_experts(schedule, activations(x, ids), weights, hidden, unweighted);
  combine(unweighted, shares.typed_data(), ids.element_count() / per_token, per_token, is.columns, result->typed_data());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_matmul, matmul,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<IntBuffer>().RemainingArgs().RemainingRets().Attr<Descriptions>("descriptions"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_input_gradient, input_gradient,
    ffi::Ffi::Bind().Arg<IntBuffer>().RemainingArgs().Ret<FloatBuffer>().Attr<Descriptions>("descriptions"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_weight_gradient, weight_gradient,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<IntBuffer>().Ret<FloatBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_experts, experts,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<IntBuffer>().Arg<FloatBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Attr<Descriptions>("descriptions"));

#pragma GCC visibility pop

}  // namespace moejax
