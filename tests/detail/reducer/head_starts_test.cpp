#include "gradsync/detail/reducer/head_starts.hpp"

#include <doctest/doctest.h>

using gradsync::detail::Clock;

TEST_CASE(
    "a bucket that finish followed at once waits for finish, until it has a head start again") {
  gradsync::detail::HeadStarts starts;
  CHECK(starts.worth_a_thread(0, 2));
  const Clock::time_point after_first = Clock::now();
  while (Clock::now() < after_first + std::chrono::milliseconds(1)) continue;
  const Clock::time_point before_second = Clock::now();
  CHECK(starts.worth_a_thread(1, 2));
  starts.end_step(before_second);

  CHECK(starts.worth_a_thread(0, 2));
  CHECK_FALSE(starts.worth_a_thread(1, 2));
  starts.end_step(Clock::now() + std::chrono::seconds(1));

  CHECK(starts.worth_a_thread(0, 2));
  CHECK(starts.worth_a_thread(1, 2));
}
