#pragma once

#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/bucketing/by_size.hpp"
#include "gradsync/detail/util/settings.hpp"

namespace gradsync::bucketing {

/// Any bucketing policy, chosen at run time.
class Any {
 public:
  Any() : Any(BySize{}) {}

  template <class B>
    requires(!std::same_as<B, Any> && BucketingPolicy<B>)
  Any(B policy)
      : follows_arrivals_(detail::follows_arrivals(policy)),
        settings_(detail::settings_of(policy)) {
    const auto shared = std::make_shared<const B>(std::move(policy));
    plan_ = [shared](const PlanInput& input) { return shared->plan(input); };
    if constexpr (ShardingPolicy<B>) {
      shards_ = [shared](ParamId id, const Parameter& parameter, int ranks) {
        return shared->shards(id, parameter, ranks);
      };
    }
  }

  [[nodiscard]] Plan plan(const PlanInput& input) const { return plan_(input); }
  [[nodiscard]] bool follows_arrivals() const noexcept { return follows_arrivals_; }
  [[nodiscard]] const std::string& settings() const noexcept { return settings_; }

  /// Whether the policy inside is a `ShardingPolicy`, and if so, its shards.
  [[nodiscard]] bool sharded() const noexcept { return static_cast<bool>(shards_); }
  [[nodiscard]] std::vector<Shard> shards_of(ParamId id, const Parameter& parameter,
                                             int ranks) const {
    return shards_(id, parameter, ranks);
  }

 private:
  std::function<Plan(const PlanInput&)> plan_;
  std::function<std::vector<Shard>(ParamId, const Parameter&, int)> shards_;
  bool follows_arrivals_;
  std::string settings_;
};

static_assert(BucketingPolicy<Any>);

}  // namespace gradsync::bucketing
