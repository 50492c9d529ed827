#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace gradsync::testing {

/// What a conformance suite found. It fits any test framework: require `passed()`, show `text()`.
struct Report {
  struct Rule {
    std::string name;
    std::string failure{};  ///< The first breach, or empty if the rule holds.
  };

  std::vector<Rule> rules;

  [[nodiscard]] bool passed() const {
    return std::all_of(rules.begin(), rules.end(),
                       [](const Rule& rule) { return rule.failure.empty(); });
  }

  /// A line for each rule.
  [[nodiscard]] std::string text() const {
    std::string lines;
    for (const auto& [name, failure] : rules) {
      lines.append(failure.empty() ? "ok      " : "FAILED  ").append(name);
      if (!failure.empty()) lines.append(": ").append(failure);
      lines += '\n';
    }
    return lines;
  }
};

}  // namespace gradsync::testing
