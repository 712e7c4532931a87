// A token takes hundreds of kernel calls of tens of microseconds each, which is too short to wake a
// thread for. These workers spin between calls, and sleep only once the model has gone quiet.
#include "thread_pool.h"

#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "export.h"

namespace moejax {

// An atomic update waits for all the reads in flight, so items are taken in runs, which shrink towards the end.
bool WorkQueue::take(Range& run) {
  std::atomic<Range>& own = shares_[own_].left;
  for (Range left = own; left.begin < left.end;) {
    run = {left.begin, left.begin + std::clamp<uint32_t>((left.end - left.begin) / 6, 1, 32)};
    if (own.compare_exchange_weak(left, {run.end, left.end})) return true;
  }
  return false;
}

bool WorkQueue::steal(Range& run) {
  for (int other = 1; other < threads_; ++other) {
    std::atomic<Range>& theirs = shares_[(own_ + other) % threads_].left;
    for (Range left = theirs; left.begin < left.end;) {
      const uint32_t middle = left.begin + (left.end - left.begin) / 2;
      if (!theirs.compare_exchange_weak(left, {left.begin, middle})) continue;
      shares_[own_].left = {middle + 1, left.end};
      return run = {middle, middle + 1}, true;
    }
  }
  return false;
}

namespace {

constexpr auto kSpinTime = std::chrono::milliseconds(2);

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : threads_(threads), shares_(threads) {
    for (int own = 1; own < threads; ++own) std::thread([this, own] { serve(own); }).detach();
  }

  int threads() const { return threads_; }

  void run(int64_t items, const std::function<void(WorkQueue&)>& work) {
    std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (!owner || items <= 1) {  // another call has the workers, or they are not needed
      WorkQueue::Share all{{{0, uint32_t(items)}}};
      WorkQueue queue(&all, 1, 0);
      return work(queue);
    }
    const auto edge = [&](int thread) { return uint32_t(items * thread / threads_); };
    for (int thread = 0; thread < threads_; ++thread) shares_[thread].left = {edge(thread), edge(thread + 1)};
    Job job{work, {}};
    std::fegetenv(&job.float_environment);
    job_ = &job;
    ++jobs_posted_;
    if (sleeping_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    WorkQueue queue(shares_.data(), threads_, 0);
    work(queue);
    job_ = nullptr;
    while (working_ > 0) std::this_thread::yield();
  }

 private:
  struct Job {
    const std::function<void(WorkQueue&)>& work;
    std::fenv_t float_environment;  // the caller's, so that no result depends on which thread made it
  };

  void wait_for_job_after(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (jobs_posted_ == seen) {
      std::this_thread::yield();
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleeping_;
      wake_.wait(lock, [&] { return jobs_posted_ != seen; });
      --sleeping_;
    }
  }

  void serve(int own) {
    WorkQueue queue(shares_.data(), threads_, own);
    for (uint64_t seen = 0;;) {
      wait_for_job_after(seen);
      seen = jobs_posted_;
      ++working_;
      if (Job* job = job_) {
        std::fesetenv(&job->float_environment);
        job->work(queue);
      }
      --working_;
    }
  }

  const int threads_;
  std::vector<WorkQueue::Share> shares_;
  std::mutex owner_, sleep_;
  std::condition_variable wake_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> jobs_posted_{0};
  std::atomic<int> working_{0}, sleeping_{0};
};

ThreadPool* pool;  // never destroyed: its threads run until the process ends

}  // namespace

void run_in_parallel(int64_t items, const std::function<void(WorkQueue&)>& work) { pool->run(items, work); }

int thread_count() { return pool->threads(); }

MOEJAX_EXPORT void moejax_start_threads(int threads) { pool = new ThreadPool(threads); }

}  // namespace moejax
