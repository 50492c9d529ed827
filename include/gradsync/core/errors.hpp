#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/util/text.hpp"

namespace gradsync {

/// What an error concerns, for programs that react to it. The message says the same in words.
struct ErrorContext {
  std::optional<std::uint64_t> step{};
  std::vector<int> ranks{};
  std::vector<std::string> parameters{};
};

/// The base of every error that gradsync throws. Its message is valid UTF-8.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, ErrorContext context = {})
      : std::runtime_error(detail::valid_text(message)),
        context_(std::make_shared<const ErrorContext>(std::move(context))) {}

  /// The step, counted from 0, if the error belongs to one.
  [[nodiscard]] std::optional<std::uint64_t> step() const noexcept { return context_->step; }
  /// The ranks at fault, in ascending order, if they are known.
  [[nodiscard]] const std::vector<int>& ranks() const noexcept { return context_->ranks; }
  /// The names of the parameters involved.
  [[nodiscard]] const std::vector<std::string>& parameters() const noexcept {
    return context_->parameters;
  }

 private:
  std::shared_ptr<const ErrorContext> context_;  // shared, so that copying cannot throw
};

/// A bad argument or a call out of order. The call had no effect.
struct UsageError : Error {
  using Error::Error;
};

/// A bucketing policy returned a plan that does not cover the parameters exactly once.
struct PlanError : Error {
  using Error::Error;
};

/// The ranks disagree about their parameters, options, steps or tags. Every rank gets it.
struct MismatchError : Error {
  using Error::Error;
};

/// The unused-parameter policy rejected a step. Every rank gets it, and the next step can run.
struct UnusedParameterError : Error {
  using Error::Error;
};

/// The replicas hold different parameter values. Every rank gets it.
struct DriftError : Error {
  using Error::Error;
};

/// A limit was passed, or memory could not be had.
struct ResourceError : Error {
  using Error::Error;
};

/// A wait passed its deadline, here or on a peer. `ranks()` are those that did not answer.
struct TimeoutError : Error {
  using Error::Error;
};

/// Another rank failed or left. `ranks()` names it.
struct PeerError : Error {
  using Error::Error;
};

/// MPI, NCCL, CUDA, a process group or the operating system reported a failure.
struct BackendError : Error {
  using Error::Error;
};

/// This rank gave up: it was interrupted, or its reducer is being destroyed.
struct AbortedError : Error {
  using Error::Error;
};

/// A member of a job that may lose ranks cannot go on: too few are left, it was voted out, or the
/// store does not answer. Its parameters are those of a step that counted.
struct MembershipError : Error {
  using Error::Error;
};

/// This rank could not start or join such a job. It has none of the job's state.
struct JoinError : Error {
  using Error::Error;
};

}  // namespace gradsync
