#pragma once

#include <unistd.h>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail {

/// The process that built an object. A forked child has a copy of the object, but none of its
/// threads, and whatever it does to the connections it does to its parent's.
class HomeProcess {
 public:
  [[nodiscard]] bool forked() const noexcept { return getpid() != pid_; }

  void refuse_if_forked() const {
    if (!forked()) return;
    throw UsageError(
        "this process was forked from a rank, and cannot take part in that rank's collectives. "
        "Synchronise gradients in the parent.");
  }

 private:
  pid_t pid_ = getpid();
};

}  // namespace gradsync::detail
