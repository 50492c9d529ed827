#include "support/property.hpp"

#include <doctest/doctest.h>

#include <vector>

namespace {

using namespace support;

/// Runs a case on threads, checks each rank, and returns rank 0's counts.
PropertyResult check_on_threads(int ranks, const PropertyCase& test) {
  std::vector<PropertyResult> results(static_cast<std::size_t>(ranks));
  run_threads(ranks, [&](backend::Threads end) {
    const auto rank = static_cast<std::size_t>(end.rank());
    results[rank] = run_property(std::move(end), test);
  });
  PropertyResult first = results[0];
  first.overlapped = 0;
  for (const PropertyResult& result : results) {
    CHECK(result.failure == std::string());
    CHECK(result.digest == first.digest);
    first.overlapped += result.overlapped;
  }
  return first;
}

}  // namespace

TEST_CASE("random schedules at 1 to 8 ranks give the float64 mean, with equal bits") {
  for (int ranks = 1; ranks <= 8; ++ranks) {
    for (const Launch launch : {Launch::automatic, Launch::manual}) {
      CAPTURE(ranks);
      const PropertyResult result = check_on_threads(
          ranks, {.seed = static_cast<std::uint64_t>((2 * ranks) + static_cast<int>(launch)),
                  .steps = 26,
                  .launch = launch});
      CHECK(result.reduced == 26);
      CHECK(result.repairs > 2);
      CHECK(result.overlapped > 0);
      CHECK(result.left_out > 0);
    }
  }
}

TEST_CASE("every combination of built-in policies is right, repairs included" *
          doctest::test_suite("sweep")) {
  int ranks = 0;
  for (PropertyCase test : every_combination()) {
    CAPTURE(test.seed);
    test.steps = 14;
    const PropertyResult result = check_on_threads(2 + (ranks++ % 7 % 3), test);
    CHECK(result.repairs > 0);
    CHECK((result.rejected > 0) == (test.unused == UnusedKind::forbid));
  }
}

TEST_CASE("abandons and empty ranks leave every policy right" * doctest::test_suite("faults")) {
  const std::vector<PropertyCase> cases = every_combination();
  std::size_t abandoned = 0;
  for (std::size_t i = 0; i < cases.size(); i += 7) {
    PropertyCase test = cases[i];
    CAPTURE(test.seed);
    test.chaos = true;
    abandoned += check_on_threads(3, test).abandoned;
  }
  CHECK(abandoned > 20);
}

TEST_CASE("2,000 steps of chaos give no wrong gradient" * doctest::test_suite("faults")) {
  const PropertyResult result = check_on_threads(
      4, {.seed = 77, .steps = 2000, .bucketing = BucketingKind::by_arrival, .chaos = true});
  CHECK(result.abandoned > 100);
  CHECK(result.repairs > 100);
  CHECK(result.reduced > 1500);
  CHECK(result.replans > 1);
}
