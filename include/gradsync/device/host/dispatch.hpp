#pragma once

// Compiles a loop once for each instruction set, and picks one at run time. Every version does the
// same operations in the same order, so hosts with different processors get the same bits.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <string_view>

// Nothing here may depend on the optimisation level: a program can mix files built at -O0 and -O2,
// and all must see the same definitions.
#if defined(__GNUC__) && !defined(__clang__)
#define GRADSYNC_LOOP __attribute__((noinline, optimize("tree-vectorize", "fp-contract=off")))
#else
#define GRADSYNC_LOOP __attribute__((noinline))
#endif

#define GRADSYNC_HOST_INLINE __attribute__((always_inline)) inline

// The first keeps a short array in registers at -O2 too. The second leaves a short loop whole for
// the vectoriser. nvcc does not know the pragma.
#ifdef __CUDACC__
#define GRADSYNC_UNROLLED
#define GRADSYNC_NOT_UNROLLED
#else
#define GRADSYNC_NOT_UNROLLED _Pragma("GCC unroll 1")
#define GRADSYNC_UNROLLED _Pragma("GCC unroll 8")
#endif

namespace gradsync::detail {

enum class Isa : std::uint8_t { portable, avx2, avx512 };

/// The best that this processor has, capped by the variable GRADSYNC_ISA (portable or avx2).
inline Isa best_isa() noexcept {
  static const Isa best = [] {
    Isa found = Isa::portable;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) found = Isa::avx2;
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl")) {
      found = Isa::avx512;
    }
#endif
    const char* variable = std::getenv("GRADSYNC_ISA");
    const std::string_view cap = variable == nullptr ? "" : variable;
    if (cap == "portable") return Isa::portable;
    return cap == "avx2" ? std::min(found, Isa::avx2) : found;
  }();
  return best;
}

template <class Loop, class... Args>
GRADSYNC_LOOP auto run_portable(Args... args) {
  return Loop::run(args...);
}

#ifdef __x86_64__
template <class Loop, class... Args>
__attribute__((target("avx2"))) GRADSYNC_LOOP auto run_avx2(Args... args) {
  return Loop::run(args...);
}

template <class Loop, class... Args>
__attribute__((target("avx512f,avx512bw,avx512vl"))) GRADSYNC_LOOP auto run_avx512(Args... args) {
  return Loop::run(args...);
}
#endif

/// Runs `Loop::run(args...)`, which must be always-inline, as compiled for this processor.
template <class Loop, class... Args>
auto run_vectorized(Args... args) {
#ifdef __x86_64__
  if (best_isa() == Isa::avx512) return run_avx512<Loop>(args...);
  if (best_isa() == Isa::avx2) return run_avx2<Loop>(args...);
#endif
  return run_portable<Loop>(args...);
}

}  // namespace gradsync::detail
