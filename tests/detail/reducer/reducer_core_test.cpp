#include <gradsync/detail/reducer/reducer_core.hpp>

#include "support/small_model.hpp"

using namespace support;

TEST_CASE("a reducer on other ranks goes on from a snapshot, with the step number and the plan") {
  const bucketing::ByArrival by_arrival{64, 64};
  Reducer first(letters(3), Threads(), {}, by_arrival);
  for (int step = 0; step < 10; ++step) {
    give(first, 0, 1);
    give(first, 2, 1);
    first.finish();
    first.clear();
  }
  const auto snapshot = detail::Access::core(first)->snapshot();
  run_threads(3, [&](Threads end) {
    Reducer next(letters(3), std::move(end), {}, by_arrival);
    CHECK(next.plan().front().front().id == 2);
    detail::Access::core(next)->resume(snapshot);
    CHECK(next.plan().front().front().id == 0);
    give(next, 0, next.rank());
    const StepReport& report = next.finish();
    CHECK(report.step == 10);
    CHECK(report.buckets[1].bytes_sent == 0);  // 'b' is still dormant
    CHECK(value_of(next, 0) == 1);
  });
}
