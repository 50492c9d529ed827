#pragma once

#include <exception>
#include <string>

#include "gradsync/backend/detail/gloo/shortage.hpp"

namespace gradsync::detail {

/// Throws for an error of `library`'s. `advice` is for one that is no shortage.
[[noreturn]] inline void throw_gloo_error(const char* library, const std::string& cause,
                                          const char* advice = "") {
  if (!tells_of_shortage(cause)) throw BackendError(cat(library, " failed: ", cause, advice));
  throw ResourceError(cat(library, " has run out of descriptors, threads or memory: ", cause,
                          ". See `ulimit -a`, or keep fewer reducers."));
}

/// Runs `call`, and turns what `library` throws into gradsync's errors.
template <class Call>
void with_gloo_errors(const char* library, Call call, const char* advice = "") {
  try {
    call();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw_gloo_error(library, error.what(), advice);
  }
}

}  // namespace gradsync::detail
