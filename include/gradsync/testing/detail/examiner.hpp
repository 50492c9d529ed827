#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <string>
#include <utility>

#include "gradsync/detail/util/hash.hpp"
#include "gradsync/detail/util/text.hpp"
#include "gradsync/testing/report.hpp"

namespace gradsync::detail {

/// Writes a report. A breach does not end its rule, so that ranks stay in step.
class Examiner {
 public:
  /// An exception is a breach too.
  void rule(std::string name, const std::function<void()>& examine) {
    report_.rules.push_back({std::move(name)});
    setting_.clear();
    try {
      examine();
    } catch (const std::exception& error) {
      require(false, "it threw: ", error.what());
    } catch (...) {
      require(false, "it threw something that is not a std::exception");
    }
  }

  /// Describes the case that the next breach belongs to.
  template <class... Words>
  void setting(const Words&... words) {
    setting_ = cat(words..., ", ");
  }

  template <class... Words>
  void require(bool holds, const Words&... words) {
    std::string& failure = report_.rules.back().failure;
    if (!holds && failure.empty()) failure = valid_text(cat(setting_, words...));
  }

  [[nodiscard]] const testing::Report& report() const noexcept { return report_; }

 private:
  testing::Report report_;
  std::string setting_;
};

/// A number below `bound` that depends only on the keys, so that any rank can draw any other's.
template <class... Keys>
std::size_t draw(std::size_t bound, Keys... keys) noexcept {
  Hash hash;
  (hash.add(static_cast<std::uint64_t>(keys)), ...);
  return hash.add(0).value() % bound;
}

}  // namespace gradsync::detail
