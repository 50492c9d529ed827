#pragma once

#include <cstddef>

#include "gradsync/bucketing/by_size.hpp"

namespace gradsync::bucketing {

/// Like `BySize`, in the order in which rank 0 sees gradients arrive. The ranks plan again after
/// the first step, and when that order has drifted for several steps. No gradient moves when they
/// do.
struct ByArrival {
  std::size_t cap_bytes = BySize{}.cap_bytes;
  std::size_t first_bytes = BySize{}.first_bytes;

  [[nodiscard]] static bool follows_arrivals() noexcept { return true; }

  [[nodiscard]] Plan plan(const PlanInput& input) const {
    return BySize{cap_bytes, first_bytes}.plan(input);
  }
};

static_assert(BucketingPolicy<ByArrival>);

}  // namespace gradsync::bucketing
