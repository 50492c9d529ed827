#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

#include "gradsync/backend/detail/c10d/shortage.hpp"

namespace gradsync::detail {

/// Throws for an error of c10d's. `advice` is for one that is no shortage.
[[noreturn]] inline void throw_c10d_error(const std::string& cause, const char* advice = "") {
  if (!tells_of_shortage(cause)) throw BackendError(cat("c10d failed: ", cause, advice));
  throw ResourceError(cat("c10d has run out of descriptors, threads or memory: ", cause,
                          ". See `ulimit -a`, or keep fewer reducers."));
}

/// Runs `call`, and turns what c10d throws into gradsync's errors.
template <class Call>
auto with_c10d_errors(Call call, const char* advice = "") {
  try {
    return call();
  } catch (const Error&) {
    throw;
  } catch (const c10::Error& error) {
    throw_c10d_error(error.what_without_backtrace(), advice);
  } catch (const std::exception& error) {
    throw_c10d_error(error.what(), advice);
  }
}

}  // namespace gradsync::detail
