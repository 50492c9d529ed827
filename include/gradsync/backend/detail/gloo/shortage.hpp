#pragma once

// Running out of descriptors, threads or memory, as a `ResourceError`.

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <string>
#include <string_view>
#include <system_error>

#include "gradsync/core/errors.hpp"

namespace gradsync::detail {

/// Throws unless a Gloo group of `ranks` has room to connect. Gloo ends the process if it cannot
/// accept a connection, so this has to be known beforehand.
inline void require_descriptors(int ranks) {
  // For a Gloo device, shared memory, a store's file, and the program's report of the error.
  constexpr int spare = 16;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  const int needed = ranks + spare;
  int unused = 0;
  for (int file = static_cast<int>(std::min<rlim_t>(limit.rlim_cur, INT_MAX)); file-- > 0;) {
    if (fcntl(file, F_GETFD) < 0 && ++unused == needed) return;
  }
  throw ResourceError(cat("connecting ", ranks, " ranks needs ", needed,
                          " free file descriptors, but ", unused, " of ", limit.rlim_cur,
                          " are left (Too many open files). Raise `ulimit -n`, or close the "
                          "reducers that are no longer used."));
}

/// Whether a library's error says that the system has run out of something. Only text tells.
inline bool tells_of_shortage(std::string_view message) {
  const auto has = [&](std::string_view part) { return message.find(part) != message.npos; };
  for (const int code : {EMFILE, ENFILE, EAGAIN, ENOMEM}) {
    if (has(std::generic_category().message(code))) return true;
  }
  return has("bad_alloc") || has("can't allocate memory");
}

}  // namespace gradsync::detail
