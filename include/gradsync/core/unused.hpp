#pragma once

#include <concepts>
#include <cstdint>

#include "gradsync/core/parameter.hpp"

namespace gradsync {

/// A parameter that got no gradient on some rank with a weight. It is the same on every rank.
struct Absence {
  ParamId id = 0;
  const Parameter& parameter;
  std::uint64_t step = 0;
  /// Steps in a row, this one included, in which no rank used it. 0 if some rank did.
  std::uint64_t steps_unused = 0;
};

/// What an absence means.
enum class Verdict : std::uint8_t {
  accept,     ///< Ranks without a gradient count as zeros. If no rank has one, there is none.
  warn,       ///< Accept, and name the parameter in the log, once in the reducer's life.
  zero_fill,  ///< Accept, but if no rank has a gradient, report zeros.
  reject,     ///< Drop the step, with an `UnusedParameterError` on every rank.
};

/// A pure function from an absence to a verdict. It may run on the communication thread, and is
/// tried on each parameter at construction, to compare the ranks' policies.
template <class U>
concept UnusedPolicy = requires(const U& policy, Absence absence) {
  { policy.judge(absence) } -> std::same_as<Verdict>;
} && std::move_constructible<U>;

}  // namespace gradsync
