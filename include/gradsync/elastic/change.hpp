#pragma once

#include <cstdint>
#include <vector>

namespace gradsync {

/// A new membership of a job that may lose ranks. Ranks keep their original numbers, and ascend.
struct MembershipChange {
  std::uint64_t generation = 0;  ///< It rises with each change.
  std::uint64_t step = 0;        ///< The first step of these ranks.
  std::vector<int> ranks{};
  std::vector<int> lost{};
  std::vector<int> joined{};  ///< A rank that was replaced at once is also among the lost.
};

}  // namespace gradsync
