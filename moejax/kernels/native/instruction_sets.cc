// Chooses at run time among the compiled copies of the inner loops.
#include <atomic>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "export.h"
#include "loops.h"

namespace moejax {

namespace portable { extern const Loops kLoops; }
namespace avx2 { extern const Loops kLoops; }
namespace avx512 { extern const Loops kLoops; }
namespace avx512_vnni { extern const Loops kLoops; }
namespace neon { extern const Loops kLoops; }

namespace {

std::vector<const Loops*> slowest_first() {
  std::vector<const Loops*> sets = {&portable::kLoops};
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&avx2::kLoops);
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return sets;
  }
  sets.push_back(&avx512::kLoops);
  if (__builtin_cpu_supports("avx512vnni")) sets.push_back(&avx512_vnni::kLoops);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neon::kLoops);
#elif defined(__aarch64__) && defined(__APPLE__)
  sets.push_back(&neon::kLoops);  // every Arm Mac has the dot product
#endif
  return sets;
}

const std::vector<const Loops*> supported = slowest_first();
std::atomic<const Loops*> chosen = supported.back();

}  // namespace

const Loops& loops() { return *chosen; }

MOEJAX_EXPORT int moejax_instruction_set_count() { return supported.size(); }
MOEJAX_EXPORT const char* moejax_instruction_set_name(int index) { return supported[index]->name; }
MOEJAX_EXPORT const char* moejax_chosen_instruction_set() { return loops().name; }
MOEJAX_EXPORT void moejax_choose_instruction_set(int index) { chosen = supported[index]; }

}  // namespace moejax
