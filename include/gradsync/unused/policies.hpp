#pragma once

#include <cstdint>

#include "gradsync/core/unused.hpp"

namespace gradsync::unused {

/// A parameter that no rank used has no gradient, so momentum and weight decay leave it alone.
/// A dead parameter is often a bug in the model, so it is named once in the log.
struct KeepAbsent {
  std::uint64_t warn_after_steps = 100;  ///< 0 means never.

  [[nodiscard]] Verdict judge(const Absence& absence) const noexcept {
    const bool dead = warn_after_steps > 0 && absence.steps_unused >= warn_after_steps;
    return dead ? Verdict::warn : Verdict::accept;
  }
};

/// A parameter that no rank used gets a gradient of zeros.
struct ZeroFill {
  static Verdict judge(const Absence& /*absence*/) noexcept { return Verdict::zero_fill; }
};

/// Every rank with a weight must use every parameter that is not frozen.
struct Forbid {
  static Verdict judge(const Absence& /*absence*/) noexcept { return Verdict::reject; }
};

static_assert(UnusedPolicy<KeepAbsent> && UnusedPolicy<ZeroFill> && UnusedPolicy<Forbid>);

}  // namespace gradsync::unused
