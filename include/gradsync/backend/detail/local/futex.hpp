#pragma once

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <thread>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>
#endif

// std::atomic::wait has no timeout and does not cross processes.
namespace gradsync::detail {

/// Sleeps while `word` is `value`, for 20 ms at most. It may return early.
inline void sleep_while(std::atomic<std::uint32_t>& word, std::uint32_t value) noexcept {
#ifdef __linux__
  const timespec limit{0, 20'000'000};
  (void)syscall(SYS_futex, &word, FUTEX_WAIT, value, &limit, nullptr, 0);
#else
  if (word.load() == value) std::this_thread::sleep_for(std::chrono::microseconds(50));
#endif
}

inline void wake_all([[maybe_unused]] std::atomic<std::uint32_t>& word) noexcept {
#ifdef __linux__
  (void)syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

}  // namespace gradsync::detail
