#pragma once

#include <gradsync/core/unused.hpp>

/// Unused parameters: an expert may get no tokens, but any other missing gradient is a bug.
struct OnlyExpertsIdle {
  static gradsync::Verdict judge(const gradsync::Absence& absence) {
    if (!absence.parameter.name.starts_with("expert")) return gradsync::Verdict::reject;
    return absence.steps_unused < 1000 ? gradsync::Verdict::accept : gradsync::Verdict::warn;
  }
};

static_assert(gradsync::UnusedPolicy<OnlyExpertsIdle>);
