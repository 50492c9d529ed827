#pragma once

#include <functional>
#include <system_error>
#include <thread>
#include <utility>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail {

/// Throws `ResourceError` if the system has no room for another thread.
inline std::thread start_thread(std::function<void()> body) {
  try {
    return std::thread(std::move(body));
  } catch (const std::system_error& error) {
    throw ResourceError(cat("could not start a thread (", error.code().message(),
                            "). Raise `ulimit -u`, `ulimit -v` or the container's limit on "
                            "processes, or keep fewer reducers."));
  }
}

}  // namespace gradsync::detail
