#pragma once

#include <chrono>
#include <cstddef>
#include <vector>

#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// Remembers how long before `finish` each of the last step's buckets was ready. Waking the
/// communication thread and being woken by it costs more than a short head start gains.
class HeadStarts {
 public:
  /// Notes that the buckets from `position` on, of `buckets`, begin to be launched now. Returns
  /// false if `finish` followed that at once in the last step.
  bool worth_a_thread(std::size_t position, std::size_t buckets) {
    if (launches_.empty()) launches_.reserve(buckets);
    launches_.push_back({position, Clock::now()});
    return position < first_short_;
  }

  void end_step(Clock::time_point finish_began) noexcept {
    first_short_ = none;
    for (; !launches_.empty(); launches_.pop_back()) {
      if (finish_began - launches_.back().time < shortest) first_short_ = launches_.back().position;
    }
  }

 private:
  static constexpr std::size_t none = ~std::size_t{0};
  static constexpr std::chrono::microseconds shortest{50};

  struct Launch {
    std::size_t position;
    Clock::time_point time;
  };

  std::vector<Launch> launches_;
  std::size_t first_short_ = none;
};

}  // namespace gradsync::detail
