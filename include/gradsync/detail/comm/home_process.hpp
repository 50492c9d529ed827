#pragma once

#include <pthread.h>
#include <unistd.h>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail {

/// `getpid`, without a system call in each collective.
inline pid_t current_process() noexcept {
  static pid_t cached = getpid();
  static const bool kept_current = pthread_atfork(nullptr, nullptr, [] { cached = getpid(); }) == 0;
  return kept_current ? cached : getpid();
}

/// The process that built an object. A forked child has a copy of the object, but none of its
/// threads, and whatever it does to the connections it does to its parent's.
class HomeProcess {
 public:
  [[nodiscard]] bool forked() const noexcept { return current_process() != pid_; }

  void refuse_if_forked() const {
    if (!forked()) return;
    throw UsageError(
        "this process was forked from a rank, and cannot take part in that rank's collectives. "
        "Synchronise gradients in the parent.");
  }

 private:
  pid_t pid_ = current_process();
};

}  // namespace gradsync::detail
