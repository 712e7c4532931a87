// What the single-threaded inner loops take, and the table through which they are called.
// A function defined here must always be inlined: it would be compiled once per instruction set, and the
// linker could pick a copy that this processor cannot run.
#pragma once

#include <cstdint>

namespace moejax {

constexpr int kTileRows = 32;
constexpr int kSpan = 256;
constexpr int kBlock = 32;            // activations that share a scale
constexpr int kBatchTokens = 64;      // multiplied by a tile at once
constexpr int kGradientTokens = 192;  // likewise on the way back, where decoding the weights costs more
constexpr int kStripColumns = 128;    // of a weight's gradient, worked out together
constexpr int kBlockQueries = 64;     // attended together
constexpr int kStretchKeys = 256;     // that share a softmax, before it is merged with the others'. Also a page of the cache
constexpr int kWidestHead = 256;
constexpr int kWidestLatent = 512;
constexpr int kMostSpanWords = 128;  // of a row's span in a file

enum class Storage : int32_t { kPacked, kFloat32, kBfloat16, kFloat16 };

// These mirror quant/blocks.py.
enum class Number : int32_t { kInteger, kFloat16, kBfloat16, kFloat32, kE8M0, kE4M3, kUnsignedE4M3 };
enum class Coding : int32_t { kLinear, kTable, kFloat8, kCodebook, kTrits };

// Value i lies at bit `first + i * stride` of a span's field words.
struct Field {
  int32_t first, stride, values, zero_point;
  Number number;
  float step;
};

// Mirrors `describe` in native/weights.py.
struct Description {
  Storage storage;
  int32_t experts, rows, columns;
  Coding coding;
  int32_t code_bits, group_size, span_words, codebook_words;
  int32_t byte_bits, zero_point;  // every weight unpacks to a byte: its value plus the zero point
  uint8_t table[16];
  Field scales, sub_scales, offsets, sub_offsets, indices, high_indices, nudges, zero_points;
};

struct Matrices {
  Description is;
  const void* values;  // floats, or words
  const uint32_t* codebook;
};

// Activations rounded to 8 bits. The sums, already scaled, carry the weights' offsets.
struct ActivationBlock {
  int8_t codes[kBlock];
  float scale, sum, half_sums[2];
};

// Tokens that go to one expert.
struct TokenBatch {
  int count;
  const float* rows[kBatchTokens];
  ActivationBlock* blocks;  // [block of a row][token]
  int experts_skipped = 0;  // between this one and the next batch's, whose first weights are fetched in advance
};

// One weight's part in the gradient of the activations that several took.
struct GradientTerm {
  const Matrices* matrices;
  const float* gradients[kGradientTokens];  // of each token's result
};

// The largest of some scores, and the sum of their odds beside it.
struct SoftmaxSums {
  float peak, total;
};

// Queries of one sequence that share a key head. Number j is head j % group of token j / group.
struct QueryBlock {
  const float* queries;  // [token][query head][head size], at the group's first head
  float* results;        // likewise
  float* log_totals;     // [token][query head]
  const void* keys;      // [position][key size]
  const void* values;    // [position][value size]
  Storage storage;
  int query_heads, head_size;
  int key_size, value_size;  // both the head size, unless the values are latents. Then a query has a part for each
  int group, first, count;
  int start;   // the position of token 0
  int window;  // how many keys a query sees at most, or 0 for all
  float scale;
  const int32_t* pages;  // if given, the page of each stretch. The keys and values are then those of page 0
  int64_t page_stride;   // in positions

  // Where a stretch begins among the keys or values.
  __attribute__((always_inline)) int64_t place_of(int stretch) const { return pages ? pages[stretch] * page_stride : stretch * kStretchKeys; }

  __attribute__((always_inline)) bool has_latents() const { return key_size != head_size; }

  // For the block's own query q.
  __attribute__((always_inline)) int first_key_of(int q) const { return window && position_of(q) >= window ? position_of(q) + 1 - window : 0; }
  __attribute__((always_inline)) int position_of(int q) const { return start + (first + q) / group; }
  __attribute__((always_inline)) int64_t index_of(int q) const { return int64_t{first + q} / group * query_heads + (first + q) % group; }
};

// What a query has from some keys: their values, summed by their odds.
struct alignas(64) Attended {
  float sums[kWidestLatent];
  SoftmaxSums softmax;
};

// For one query head. Its gradients of the keys and values, [position][head size], are added to.
struct HeadGradient {
  QueryBlock forward;
  const float* d_results;
  float *d_queries, *d_keys, *d_values;
};

// The indexer's queries for some tokens.
struct IndexQueries {
  const float* queries;  // [token][head][size]
  int tokens, heads, size;
};

// Some tokens of one sequence, of which the first `live` are real.
struct Row {
  int64_t first_token;  // among those of all rows
  int start, live;
  const int32_t* places;  // in the cache: its slot, or for attention its pages
  const int32_t* firsts;  // if given: for each token, the position at which its own sequence begins
};

// The operands of delta_rule/__init__.py.
struct DeltaLayer {
  const float *channels, *log_decays, *strengths, *filters;
  float *memory, *recent, *results;
  int tokens, key_heads, group, key_size, value_size, taps;
  bool alternate;
};

// Mirrors `_Repacking` in native/on_host.py.
struct Repacking {
  const uint32_t *sources, *rotations, *masks, *flips;
  int64_t row_bytes, span_bytes, span_words, moves;
};

struct Loops {
  const char* name;
  void (*round_activations)(const TokenBatch&, int columns);
  // Writes sums[token][row of the tile].
  void (*multiply_tile)(const Matrices&, int expert, int tile, const TokenBatch&, float* sums);
  int64_t transposed_scratch_bytes;
  // Writes one span's columns of each token's result.
  void (*multiply_transposed)(const GradientTerm*, int count, int expert, int span, int tokens, float* const* results, void* scratch);
  // Adds to sums[column of the left][kStripColumns], for the first `width` columns of the right.
  void (*add_outer_products)(const TokenBatch& left, int rows, const TokenBatch& right, int width, float* sums);

  void (*rms_norm)(const float* x, const float* scale, float epsilon, int width, float* result);
  void (*rotate)(const float* x, const float* cosines, const float* sines, int pairs, int width, float* result);
  void (*swiglu)(const float* gates, const float* ups, int width, float* result);
  float (*swiglu_gradient)(const float* gates, const float* ups, float share, const float* d_results, int width, float* d_gates, float* d_ups);
  void (*weighted_sum)(const float* rows, const float* weights, int count, int width, float* result);
  SoftmaxSums (*sum_odds)(const float* scores, int width, float* odds);

  void (*attend)(const QueryBlock&, int stretch, Attended* by_query);
  void (*merge_attended)(Attended& whole, const Attended& later, int value_size);
  int64_t (*attend_backward_scratch)(int tokens);  // in floats
  void (*attend_backward)(const HeadGradient&, float* scratch);
  // scores[token][key] = the sum over heads of relu(query . key), for at most kBlockQueries queries.
  void (*score_keys)(const IndexQueries&, const void* keys, int count, float* scores, int64_t stride);

  int64_t (*recurrence_scratch)(const DeltaLayer&);  // in floats
  // Takes one key head through rows that continue each other.
  void (*recur)(const DeltaLayer&, const Row*, int count, int head, float* scratch);
  void (*repack_tile)(const Repacking&, const uint8_t* first_row, int rows, uint32_t* tile);
  int64_t (*spin_dot_products)(int rounds);  // returns the operations done
};

// The loops of the chosen instruction set.
const Loops& loops();

}  // namespace moejax
