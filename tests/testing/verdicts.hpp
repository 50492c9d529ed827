#pragma once

#include <doctest/doctest.h>

#include <gradsync/testing/conformance.hpp>
#include <string>

namespace conformance {

using namespace gradsync;

inline void check_passes(const testing::Report& report) {
  CHECK(!report.rules.empty());
  CHECK_MESSAGE(report.passed(), report.text());
}

/// The rule that has `rule` in its name must have failed, with `words` in the reason.
inline void check_breaks(const testing::Report& report, const std::string& rule,
                         const std::string& words) {
  bool found = false;
  for (const auto& [name, failure] : report.rules) {
    found = found || (name.find(rule) != std::string::npos && !failure.empty() &&
                      failure.find(words) != std::string::npos);
  }
  CHECK(!report.passed());
  CHECK_MESSAGE(found, rule, ": ", words, " is not in\n", report.text());
}

}  // namespace conformance
