#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace moejax {

// For memory that is about to be written for the first time. In small pages, the faults would take a tenth of a prefill.
void prefer_huge_pages(void* start, size_t bytes);

// Floats for the length of one call. Up to the size that a step of prefill needs, the next call gets the same ones,
// where XLA would map and clear new pages.
class Scratch {
 public:
  explicit Scratch(size_t count);

  float* data() const { return data_; }  // null if there is no memory

 private:
  std::unique_lock<std::mutex> lease_;
  std::unique_ptr<float[]> own_;
  float* data_;
};

// Memory of this thread's own, aligned to a cache line. It is valid until the thread next asks for this type.
template <typename T>
T* thread_scratch(size_t count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (const size_t needed = count * sizeof(T) / sizeof(Line) + 1; lines.size() < needed) lines = std::vector<Line>(needed);
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace moejax
