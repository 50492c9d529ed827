#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <utility>

#include "gradsync/unused/policies.hpp"

namespace gradsync::unused {

/// Any unused-parameter policy, chosen at run time.
class Any {
 public:
  Any() : Any(KeepAbsent{}) {}

  template <class U>
    requires(!std::same_as<U, Any> && UnusedPolicy<U>)
  Any(U policy)
      : judge_([shared = std::make_shared<const U>(std::move(policy))](const Absence& absence) {
          return shared->judge(absence);
        }) {}

  [[nodiscard]] Verdict judge(const Absence& absence) const { return judge_(absence); }

 private:
  std::function<Verdict(const Absence&)> judge_;
};

static_assert(UnusedPolicy<Any>);

}  // namespace gradsync::unused
