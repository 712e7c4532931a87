// Work that runs at this processor's limits, for `moejax check` to time.
#include <atomic>

#include "export.h"
#include "loops.h"
#include "thread_pool.h"

namespace moejax {

// Returns the operations done.
MOEJAX_EXPORT int64_t moejax_spin_dot_products(int64_t pieces) {
  std::atomic<int64_t> operations{0};
  run_in_parallel(pieces, [&](WorkQueue& queue) {
    queue.for_each([&](int64_t) { operations += loops().spin_dot_products(1 << 14); });
  });
  return operations;
}

// One byte of each cache line, which fetches them all.
MOEJAX_EXPORT int64_t moejax_read_mebibytes(const uint8_t* memory, int64_t count) {
  std::atomic<int64_t> total{0};
  run_in_parallel(count, [&](WorkQueue& queue) {
    queue.for_each([&](int64_t piece) {
      int64_t sum = 0;
      for (int64_t at = piece << 20; at < (piece + 1) << 20; at += 64) sum += memory[at], __builtin_prefetch(memory + at + 4096);
      total += sum;
    });
  });
  return total;
}

}  // namespace moejax
