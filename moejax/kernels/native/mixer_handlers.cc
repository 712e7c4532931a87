// The handlers of attention, its indexer and the delta rule.
#include <algorithm>
#include <limits>
#include <vector>

#include "attention.h"
#include "delta_rule.h"
#include "handlers.h"
#include "indexer.h"

namespace moejax {
namespace {

// Returns no rows if any does not fit. Each row has one or more of the cache's places, which are pages or slots.
std::vector<Row> read_rows(const IntBuffer& starts, const IntBuffer& stops, const IntBuffer& places,
                           const ffi::RemainingArgs& packed, int tokens, int64_t place_count, int64_t tokens_in_a_place) {
  const int32_t* firsts = packed.empty() ? nullptr : packed.get<IntBuffer>(0)->typed_data();
  const int64_t count = starts.element_count(), each = places.element_count() / count;
  const auto is_outside = [&](int32_t place) { return place < 0 || place >= place_count; };
  if (std::any_of(places.typed_data(), places.typed_data() + count * each, is_outside)) return {};
  std::vector<Row> rows;
  for (int64_t b = 0; b < count; ++b) {
    const int start = starts.typed_data()[b], stop = stops.typed_data()[b];
    if (start < 0 || stop < start || stop - start > tokens || stop > each * tokens_in_a_place) return {};
    rows.push_back({b * tokens, start, stop - start, places.typed_data() + b * each, firsts ? firsts + b * tokens : nullptr});
  }
  return rows;
}

ffi::Error no_room() { return ffi::Error::InvalidArgument("the tokens do not fit in the cache"); }

Storage storage_of(const ffi::AnyBuffer& cache) { return cache.element_type() == ffi::F32 ? Storage::kFloat32 : Storage::kBfloat16; }

AttentionLayer attention_layer(const FloatBuffer& queries, const ffi::AnyBuffer& keys, const ffi::AnyBuffer& values,
                               const IntBuffer& pages, float* results, float* log_totals, float scale, int window) {
  const auto query_shape = queries.dimensions(), cache_shape = keys.dimensions();
  return {queries.typed_data(), keys.untyped_data(), values.untyped_data(), results, log_totals, storage_of(keys),
          int(query_shape[1]), int(cache_shape[2]), int(pages.element_count() / query_shape[0]),
          int(query_shape[2]), int(cache_shape[1]), int(query_shape[3]), int(cache_shape[3]), int(values.dimensions()[3]), scale, window};
}

// The cache's results alias its arguments, here and in `delta_rule`. With a block size of 0, the blocks are not read.
ffi::Error attention(FloatBuffer queries, FloatBuffer new_keys, FloatBuffer new_values, ffi::AnyBuffer, ffi::AnyBuffer, IntBuffer blocks,
                     IntBuffer starts, IntBuffer stops, IntBuffer pages, ffi::RemainingArgs packed, FloatResult results,
                     ffi::Result<ffi::AnyBuffer> keys, ffi::Result<ffi::AnyBuffer> values, FloatResult log_totals, float scale,
                     int32_t window, int32_t block_size) {
  AttentionLayer layer = attention_layer(queries, *keys, *values, pages, fresh(*results), log_totals->typed_data(), scale, window);
  const std::vector<Row> rows = read_rows(starts, stops, pages, packed, layer.tokens, keys->dimensions()[0], layer.page_tokens);
  if (rows.empty()) return no_room();
  if (block_size) {
    layer.blocks = blocks.typed_data(), layer.block_count = blocks.dimensions().back(), layer.block_size = block_size;
    if (!names_only_finished_blocks(layer, rows)) return ffi::Error::InvalidArgument("a token has chosen a block that is not finished");
  }
  append_and_attend(layer, rows, new_keys.typed_data(), new_values.typed_data());
  return ffi::Error::Success();
}

ffi::Error attention_gradient(FloatBuffer queries, ffi::AnyBuffer keys, ffi::AnyBuffer values, FloatBuffer results,
                              FloatBuffer log_totals, FloatBuffer d_results, IntBuffer starts, IntBuffer stops, IntBuffer pages,
                              ffi::RemainingArgs packed, FloatResult d_queries, FloatResult d_keys, FloatResult d_values, float scale,
                              int32_t window) {
  const AttentionLayer layer = attention_layer(queries, keys, values, pages, results.typed_data(), log_totals.typed_data(), scale, window);
  const std::vector<Row> rows = read_rows(starts, stops, pages, packed, layer.tokens, keys.dimensions()[0], layer.page_tokens);
  if (rows.empty()) return no_room();
  attend_backward(layer, rows, d_results.typed_data(), fresh(*d_queries), fresh(*d_keys), fresh(*d_values));
  return ffi::Error::Success();
}

ffi::Error indexer(FloatBuffer queries, FloatBuffer keys, IntBuffer starts, IntBuffer stops, IntBuffer pages,
                   ffi::RemainingArgs packed, ffi::Result<IntBuffer> chosen, int32_t block_size) {
  const auto shape = queries.dimensions();
  const int page_blocks = keys.dimensions()[2];
  const std::vector<Row> rows = read_rows(starts, stops, pages, packed, shape[1], keys.dimensions()[0], int64_t{page_blocks} * block_size);
  if (rows.empty()) return no_room();
  choose_blocks({queries.typed_data(), keys.typed_data(), chosen->typed_data(), int(shape[1]), int(shape[2]),
                 int(shape[3]), page_blocks, int(pages.element_count() / shape[0]), int(chosen->dimensions().back()), block_size},
                rows);
  return ffi::Error::Success();
}

ffi::Error delta_rule(FloatBuffer channels, FloatBuffer log_decays, FloatBuffer strengths, FloatBuffer filters, FloatBuffer,
                      FloatBuffer, IntBuffer starts, IntBuffer stops, IntBuffer slots, ffi::RemainingArgs packed,
                      FloatResult results, FloatResult memory, FloatResult recent, bool alternate) {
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

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_attention, attention,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>()
        .Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<FloatBuffer>()
        .Attr<float>("scale").Attr<int32_t>("window").Attr<int32_t>("block_size"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_attention_gradient, attention_gradient,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>()
        .Arg<FloatBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Ret<FloatBuffer>().Ret<FloatBuffer>().Attr<float>("scale").Attr<int32_t>("window"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_indexer, indexer,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().RemainingArgs()
        .Ret<IntBuffer>().Attr<int32_t>("block_size"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    moejax_delta_rule, delta_rule,
    ffi::Ffi::Bind().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>().Arg<FloatBuffer>()
        .Arg<FloatBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().Arg<IntBuffer>().RemainingArgs()
        .Ret<FloatBuffer>().Ret<FloatBuffer>().Ret<FloatBuffer>().Attr<bool>("alternate"));

#pragma GCC visibility pop

}  // namespace moejax
