#pragma once

#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "gradsync/bucketing/by_size.hpp"

namespace gradsync::bucketing {

/// The caller's own buckets, in launch order. A group of several dtypes becomes one bucket for
/// each. Frozen and empty parameters are passed over, and those in no group follow, bucketed by
/// `rest`.
struct Groups {
  std::vector<std::vector<ParamId>> groups{};
  BySize rest{};

  [[nodiscard]] Plan plan(const PlanInput& input) const {
    enum State : char { passed_over, wanted, listed };
    std::vector<State> states(input.parameters.size(), passed_over);
    for (const ParamId id : input.order) states[id] = wanted;

    Plan plan;
    for (const std::vector<ParamId>& group : groups) {
      std::array<Bucket, 4> by_dtype;
      for (const ParamId id : group) {
        if (id >= states.size()) {
          throw PlanError(detail::cat("a group has parameter ", id, ", but there are ",
                                      states.size(), " parameters."));
        }
        const Parameter& parameter = input.parameters[id];
        if (states[id] == listed) {
          throw PlanError(detail::cat(detail::quote(parameter.name), " is in the groups twice."),
                          {.parameters = {parameter.name}});
        }
        if (std::exchange(states[id], listed) == wanted) {
          by_dtype.at(static_cast<std::size_t>(parameter.dtype))
              .push_back({id, 0, parameter.count()});
        }
      }
      for (Bucket& bucket : by_dtype) {
        if (!bucket.empty()) plan.push_back(std::move(bucket));
      }
    }

    std::vector<ParamId> others;
    for (const ParamId id : input.order) {
      if (states[id] == wanted) others.push_back(id);
    }
    for (Bucket& bucket : rest.plan({input.parameters, input.accumulation, others})) {
      plan.push_back(std::move(bucket));
    }
    return plan;
  }
};

static_assert(BucketingPolicy<Groups>);

}  // namespace gradsync::bucketing
