#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "gradsync/detail/util/settings.hpp"
#include "gradsync/unused/policies.hpp"

namespace gradsync::unused {

/// Any unused-parameter policy, chosen at run time.
class Any {
 public:
  Any() : Any(KeepAbsent{}) {}

  template <class U>
    requires(!std::same_as<U, Any> && UnusedPolicy<U>)
  Any(U policy)
      : settings_(detail::settings_of(policy)),
        judge_([shared = std::make_shared<const U>(std::move(policy))](const Absence& absence) {
          return shared->judge(absence);
        }) {}

  [[nodiscard]] Verdict judge(const Absence& absence) const { return judge_(absence); }
  [[nodiscard]] const std::string& settings() const noexcept { return settings_; }

 private:
  std::string settings_;
  std::function<Verdict(const Absence&)> judge_;
};

static_assert(UnusedPolicy<Any>);

}  // namespace gradsync::unused
