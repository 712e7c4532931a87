#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace moejax {

// One thread's view of a job. Each starts on an even share of the items and works through it in order, which keeps
// its reads one stream. One that runs out takes the later half of what another has left.
class WorkQueue {
 public:
  struct alignas(8) Range {
    uint32_t begin, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> left;
  };

  WorkQueue(Share* shares, int threads, int own) : shares_(shares), threads_(threads), own_(own) {}

  template <typename Visit>
  void for_each(Visit visit) {
    for (Range run; take(run) || steal(run);) {
      for (int64_t item = run.begin; item < run.end; ++item) visit(item);
    }
  }

 private:
  bool take(Range& run);
  bool steal(Range& run);

  Share* const shares_;
  const int threads_, own_;
};

// Calls `work` on this thread and on any of the pool's that arrive in time. There are fewer than 2^32 items.
void run_in_parallel(int64_t items, const std::function<void(WorkQueue&)>& work);

int thread_count();

// Rows are shared out in pieces that are worth another thread's while, so one token's stay with the caller.
template <typename Visit>
void for_each_row(int64_t rows, int64_t floats_in_a_row, Visit visit) {
  constexpr int64_t kFloatsInAPiece = 1 << 15;
  const int64_t piece = std::max<int64_t>(1, kFloatsInAPiece / floats_in_a_row);
  const auto visit_piece = [&](int64_t item) {
    for (int64_t row = item * piece; row < std::min(rows, (item + 1) * piece); ++row) visit(row);
  };
  if (rows <= piece) return visit_piece(0);
  run_in_parallel((rows + piece - 1) / piece, [&](WorkQueue& queue) { queue.for_each(visit_piece); });
}

}  // namespace moejax
