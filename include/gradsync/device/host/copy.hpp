#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gradsync/device/host/dispatch.hpp"

namespace gradsync::detail {

/// Copies of this size bypass the cache. An ordinary store first fetches the line that it replaces,
/// which adds half to the memory traffic, and memcpy avoids that only for copies larger than the
/// whole cache: it cannot know that a backward pass makes hundreds in a row.
inline constexpr std::size_t streaming_bytes = std::size_t{256} << 10U;

#ifdef __x86_64__
/// `to` is aligned to 64 bytes. Assembly, because <immintrin.h> would slow every user's build.
__attribute__((target("avx2"), noinline)) inline void stream_lines(std::byte* to,
                                                                   const std::byte* from,
                                                                   std::size_t lines) noexcept {
  for (; lines > 0; --lines, to += 64, from += 64) {
    asm volatile(
        "prefetcht0 4096(%1); vmovdqu (%1), %%ymm0; vmovdqu 32(%1), %%ymm1;"
        "vmovntdq %%ymm0, (%0); vmovntdq %%ymm1, 32(%0)"
        :
        : "r"(to), "r"(from)
        : "xmm0", "xmm1", "memory");
  }
  // Streaming stores are not ordered by the locks and atomics that publish the data.
  asm volatile("sfence; vzeroupper"
               :
               :
               : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                 "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory");
}

/// The same copy with ordinary stores, which asks early for the lines of both sides.
__attribute__((noinline)) inline void fetch_lines(std::byte* to, const std::byte* from,
                                                  std::size_t lines) noexcept {
  for (; lines > 0; --lines, to += 64, from += 64) {
    asm("prefetcht0 2048(%0); prefetcht0 2048(%1)" : : "r"(to), "r"(from));
    std::memcpy(to, from, 64);
  }
}

/// On Xeons of the Skylake design, one core's streaming stores are slower than ordinary ones.
inline bool streams_slowly() noexcept {
  return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
         __builtin_cpu_is("cooperlake");
}
#endif

/// `memcpy`, for gradients. With `streams`, it is a part of a copy that is too large for the cache.
inline void copy_bytes(void* to, const void* from, std::size_t bytes,
                       bool streams = false) noexcept {
  auto* target = static_cast<std::byte*>(to);
  const auto* source = static_cast<const std::byte*>(from);
  std::size_t done = 0;
#ifdef __x86_64__
  if (bytes >= (streams ? 4096 : streaming_bytes) && best_isa() != Isa::portable) {
    const std::size_t head = (64 - (reinterpret_cast<std::uintptr_t>(to) % 64)) % 64;
    const std::size_t lines = (bytes - head) / 64;
    std::memcpy(target, source, head);
    (streams_slowly() ? fetch_lines : stream_lines)(target + head, source + head, lines);
    done = head + (64 * lines);
  }
#endif
  std::memcpy(target + done, source + done, bytes - done);
}

}  // namespace gradsync::detail
