// The delta rule, token by token. The memory's columns are independent, so a strip of them that fits the first-level
// cache goes through a block of tokens at a time.
#pragma once

#include "../loops.h"
#include "vector.h"

namespace moejax {
namespace {

constexpr int kStripVectors = 2, kStrip = kStripVectors * kLanes;
constexpr int kBlockTokens = 32;
constexpr float kNormEpsilon = 1e-6f;

ALWAYS_INLINE void copy_floats(float* to, const float* from, int64_t count) {
  __builtin_memmove(to, from, sizeof(float) * count);
}

ALWAYS_INLINE void clear_floats(float* to, int64_t count) { __builtin_memset(to, 0, sizeof(float) * count); }

// The last strip of a head may be narrower.
ALWAYS_INLINE void copy_strip(float* to, const float* from, int width) {
  if (width >= kStrip) __builtin_memcpy(to, from, sizeof(float) * kStrip);
  else copy_floats(to, from, width);
}

void normalise(float* x, int count, float length) {
  Floats squares{};
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) squares += load<Floats>(x + i) * load<Floats>(x + i);
  float sum = reduce<float>(squares, kAdd);
  for (; i < count; ++i) sum += x[i] * x[i];
  const float scale = length / __builtin_sqrtf(sum + kNormEpsilon);
  for (i = 0; i < count; ++i) x[i] *= scale;
}

// One key head of one sequence. Its rows in the scratch are padded, so that whole vectors can be read past their ends.
class Recurrence {
 public:
  Recurrence(const DeltaLayer& layer, int head, float* scratch)
      : is_(layer), head_(head), channels_(2 * layer.key_size + layer.group * layer.value_size),
        stride_((channels_ / kStrip + 2) * kStrip), strips_((layer.value_size + kStrip - 1) / kStrip),
        memory_size_(int64_t{layer.group} * strips_ * layer.key_size * kStrip), scratch_(scratch) {}

  int64_t scratch_size() const { return memory_size_ + stride_ * (2 * is_.taps + 2 * kBlockTokens); }

  void run(const Row* rows, int count) {
    const int64_t at = int64_t{*rows->places} * is_.key_heads + head_;
    float* kept_memory = is_.memory + at * is_.group * is_.key_size * is_.value_size;
    float* kept_recent = is_.recent + at * (is_.taps - 1) * channels_;
    gather(filters(), is_.filters, is_.taps);
    copy_rows(window(), stride_, kept_recent, channels_, is_.taps - 1);
    each_strip(kept_memory, [](float* strip, float* kept, int width) { copy_strip(strip, kept, width); });
    for (const Row* row = rows; row < rows + count; ++row) run_row(*row);
    each_strip(kept_memory, [](float* strip, float* kept, int width) { copy_strip(kept, strip, width); });
    copy_rows(kept_recent, channels_, window(), stride_, is_.taps - 1);
  }

 private:
  float* memory() const { return scratch_; }
  float* filters() const { return memory() + memory_size_; }
  float* window() const { return filters() + is_.taps * stride_; }  // the recent tokens, and then the block's
  float* mixed() const { return window() + (is_.taps - 1 + kBlockTokens) * stride_; }  // with a spare row
  float* strip(int member, int index) const { return memory() + (int64_t{member} * strips_ + index) * is_.key_size * kStrip; }

  void copy_rows(float* to, int64_t to_stride, const float* from, int64_t from_stride, int count) const {
    for (int i = 0; i < count; ++i) copy_floats(to + i * to_stride, from + i * from_stride, channels_);
  }

  int value_head(int member) const { return is_.alternate ? member * is_.key_heads + head_ : head_ * is_.group + member; }

  // This head's query, key and values, from rows of all the channels.
  void gather(float* to, const float* from, int rows) const {
    const int64_t keys = is_.key_size, values = is_.value_size, all_keys = is_.key_heads * keys;
    for (int row = 0; row < rows; ++row, to += stride_, from += int64_t{is_.key_heads} * channels_) {
      for (int cue = 0; cue < 2; ++cue) copy_floats(to + cue * keys, from + cue * all_keys + head_ * keys, keys);
      for (int member = 0; member < is_.group; ++member) {
        copy_floats(to + 2 * keys + member * values, from + 2 * all_keys + value_head(member) * values, values);
      }
    }
  }

  template <typename Visit>
  void each_strip(float* kept, Visit visit) const {
    for (int member = 0; member < is_.group; ++member) {
      for (int key = 0; key < is_.key_size; ++key, kept += is_.value_size) {
        for (int s = 0; s < strips_; ++s) visit(strip(member, s) + key * kStrip, kept + s * kStrip, is_.value_size - s * kStrip);
      }
    }
  }

  void run_row(const Row& row) {
    const auto begins = [&](int token) { return row.start + token == (row.firsts ? row.firsts[token] : 0); };
    for (int first = 0, end; first < row.live; first = end) {
      for (end = first + 1; end < smaller(row.live, first + kBlockTokens) && !begins(end);) ++end;
      if (begins(first)) clear_floats(memory(), memory_size_), clear_floats(window(), (is_.taps - 1) * stride_);
      const int64_t at = (row.first_token + first) * is_.key_heads;
      convolve(is_.channels + at * channels_, end - first);
      for (int member = 0; member < is_.group; ++member) {
        for (int s = 0; s < strips_; ++s) run_strip(at * is_.group + value_head(member), member, s, end - first);
      }
    }
  }

  void convolve(const float* channels, int tokens) const {
    const int held = is_.taps - 1;
    gather(window() + held * stride_, channels, tokens);
    for (int t = 0; t < tokens; ++t) {
      const float *inputs = window() + t * stride_, *weights = filters();
      float* out = mixed() + t * stride_;
      for (int c = 0; c < channels_; c += kLanes) {
        Floats sum{};
        for (int64_t at = c; at <= c + held * stride_; at += stride_) sum += load<Floats>(inputs + at) * load<Floats>(weights + at);
        store(out + c, sum / (1 + exponential(-sum)));
      }
      normalise(out, is_.key_size, 1 / __builtin_sqrtf(is_.key_size));
      normalise(out + is_.key_size, is_.key_size, 1);
    }
    copy_floats(window(), window() + tokens * stride_, held * stride_);
  }

  // One pass over the strip writes a token, answers its query, and recalls what the next token's key finds.
  void run_strip(int64_t gate_at, int member, int index, int tokens) const {
    const int keys = is_.key_size, column = index * kStrip;
    float* __restrict state = strip(member, index);
    const float* query = mixed();
    Floats recalled[kStripVectors] = {};
    for (int i = 0; i < keys; ++i) {
      UNROLL for (int v = 0; v < kStripVectors; ++v) recalled[v] += query[keys + i] * load<Floats>(state + i * kStrip + v * kLanes);
    }
    for (int t = 0; t < tokens; ++t, query += stride_, gate_at += is_.key_heads * is_.group) {
      const float *key = query + keys, *next_key = key + stride_, *values = key + keys + member * is_.value_size + column;
      const Floats decay = exponential(splat(is_.log_decays[gate_at]));
      Floats update[kStripVectors], answer[kStripVectors] = {};
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        update[v] = is_.strengths[gate_at] * (load<Floats>(values + v * kLanes) - decay * recalled[v]);
        recalled[v] = Floats{};
      }
      for (int i = 0; i < keys; ++i) {
        UNROLL for (int v = 0; v < kStripVectors; ++v) {
          const Floats written = decay * load<Floats>(state + i * kStrip + v * kLanes) + key[i] * update[v];
          store(state + i * kStrip + v * kLanes, written);
          answer[v] += query[i] * written, recalled[v] += next_key[i] * written;
        }
      }
      float answers[kStrip];
      UNROLL for (int v = 0; v < kStripVectors; ++v) store(answers + v * kLanes, answer[v]);
      copy_strip(is_.results + gate_at * is_.value_size + column, answers, is_.value_size - column);
    }
  }

  const DeltaLayer is_;
  const int head_, channels_;
  const int64_t stride_;
  const int strips_;
  const int64_t memory_size_;
  float* const scratch_;
};

int64_t recurrence_scratch(const DeltaLayer& layer) { return Recurrence(layer, 0, nullptr).scratch_size(); }

void recur(const DeltaLayer& layer, const Row* rows, int count, int head, float* scratch) {
  Recurrence(layer, head, scratch).run(rows, count);
}

}  // namespace
}  // namespace moejax
