#pragma once

#include <unistd.h>

namespace gradsync::detail {

/// Closes a file descriptor, unless it is negative.
struct Descriptor {
  explicit Descriptor(int opened = -1) noexcept : number(opened) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number >= 0) close(number);
  }

  int number;
};

}  // namespace gradsync::detail
