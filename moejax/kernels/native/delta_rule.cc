#include "delta_rule.h"

#include <algorithm>

#include "scratch.h"
#include "thread_pool.h"

namespace moejax {
namespace {

struct Chain {
  const Row* rows;
  int count;
};

std::vector<Chain> chains_of(const std::vector<Row>& rows) {
  std::vector<Chain> chains;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (!rows[i].live) continue;
    if (i && rows[i - 1].live && *rows[i - 1].places == *rows[i].places) ++chains.back().count;
    else chains.push_back({&rows[i], 1});
  }
  return chains;
}

}  // namespace

void apply_delta_rule(const DeltaLayer& layer, const std::vector<Row>& rows) {
  const int64_t width = int64_t{layer.key_heads} * layer.group * layer.value_size;
  for (const Row& row : rows) {
    std::fill_n(layer.results + (row.first_token + row.live) * width, (layer.tokens - row.live) * width, 0.0f);
  }
  const std::vector<Chain> chains = chains_of(rows);
  run_in_parallel(chains.size() * layer.key_heads, [&](WorkQueue& queue) {
    float* const scratch = thread_scratch<float>(loops().recurrence_scratch(layer));
    queue.for_each([&](int64_t item) {
      const Chain& chain = chains[item / layer.key_heads];
      loops().recur(layer, chain.rows, chain.count, item % layer.key_heads, scratch);
    });
  });
}

}  // namespace moejax
