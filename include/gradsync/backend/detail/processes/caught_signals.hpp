#pragma once

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstddef>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail {

/// While it lives, the signals that ask a process to end are only noted, so that the parent of
/// ranks can end those first. A signal that the program ignores stays ignored.
class CaughtSignals {
 public:
  /// Throws `UsageError` if there is another in this process, since handlers are the process's.
  CaughtSignals() {
    if (in_use.exchange(true))
      throw UsageError("run_processes is running on another thread. Call it from one at a time.");
    first_signal = 0;
    struct sigaction action{};
    action.sa_sigaction = note;
    action.sa_flags = SA_SIGINFO | SA_RESTART;
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      to_pass_on[i] = false;
      sigaction(numbers[i], nullptr, &before_[i]);
      if (before_[i].sa_handler != SIG_IGN) sigaction(numbers[i], &action, nullptr);
    }
  }
  CaughtSignals(const CaughtSignals&) = delete;
  CaughtSignals& operator=(const CaughtSignals&) = delete;
  ~CaughtSignals() { restore(); }

  /// The first signal that was caught, or 0.
  [[nodiscard]] static int first() noexcept { return first_signal.load(); }

  /// Calls `send(number)` for each signal since the last call that has reached only this process.
  template <class Send>
  static void pass_on(Send send) {
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      if (to_pass_on[i].exchange(false)) send(numbers[i]);
    }
  }

  /// `fork`, with the program's own handlers in the child before any of the signals reaches it.
  [[nodiscard]] pid_t fork_child() const noexcept {
    sigset_t these{};
    sigset_t mask{};
    sigemptyset(&these);
    for (const int number : numbers) sigaddset(&these, number);
    pthread_sigmask(SIG_BLOCK, &these, &mask);
    const pid_t child = fork();
    if (child == 0) restore();
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    return child;
  }

 private:
  static constexpr std::array<int, 3> numbers{SIGINT, SIGTERM, SIGHUP};
  static inline std::atomic<bool> in_use;
  static inline std::atomic<int> first_signal;
  static inline std::array<std::atomic<bool>, numbers.size()> to_pass_on;

  static void note(int number, siginfo_t* info, void* /*context*/) noexcept {
    int none = 0;
    first_signal.compare_exchange_strong(none, number);
    // A terminal sends Ctrl-C to the ranks as well, and a second one could cut their clean-up
    // short.
    if (number == SIGINT && info->si_code == SI_KERNEL) return;
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      if (numbers[i] == number) to_pass_on[i] = true;
    }
  }

  void restore() const noexcept {
    for (std::size_t i = 0; i < numbers.size(); ++i) sigaction(numbers[i], &before_[i], nullptr);
    in_use = false;
  }

  std::array<struct sigaction, numbers.size()> before_{};
};

}  // namespace gradsync::detail
