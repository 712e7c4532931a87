#include "scratch.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace moejax {
namespace {

constexpr size_t kMostKept = 32 << 20;  // floats
constexpr size_t kLineBytes = 64;

std::mutex kept_in_use;
float* kept;  // never freed at exit, when a kernel may still be running
size_t kept_count;

float* allocate(size_t count) {
  float* floats = new (std::nothrow) float[count + kLineBytes / sizeof(float)];
  if (floats) prefer_huge_pages(floats, count * sizeof(float));
  return floats;
}

float* on_a_line(float* floats) { return floats + -reinterpret_cast<uintptr_t>(floats) % kLineBytes / sizeof(float); }

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 4 << 10, kHugePage = 2 << 20;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(start) % kPage;
  if (bytes >= 2 * kHugePage) madvise(static_cast<char*>(start) + skipped, (bytes - skipped) / kPage * kPage, MADV_HUGEPAGE);
#endif
}

Scratch::Scratch(size_t count) : lease_(kept_in_use, std::defer_lock) {
  if (count > kMostKept || !lease_.try_lock()) {
    own_.reset(allocate(count));
  } else if (!kept || count > kept_count) {
    delete[] kept;
    kept = allocate(kept_count = count);
  }
  data_ = on_a_line(lease_ ? kept : own_.get());
}

}  // namespace moejax
