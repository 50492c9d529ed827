#include "../../examples/policies/stochastic_bf16.cuh"

#include <algorithm>
#include <gradsync/step_graph.cuh>

#include "support/gpu.hpp"
#ifdef GRADSYNC_SIMULATED  // nvcc takes long over the suites
#include "testing/verdicts.hpp"
#endif

namespace gpu {
namespace {

#ifdef GRADSYNC_SIMULATED
TEST_CASE("the example wire with its own kernel passes the precision suite" *
          doctest::test_suite("ranks")) {
  once([] {
    on_ranks(2, [](const Rank& me) {
      conformance::check_passes(
          testing::check_precision([] { return precision::Native{StochasticBf16{}}; },
                                   [&] { return me.backend(); }, {.tolerance = 0.02}));
    });
  });
}
#endif

TEST_CASE("the example's kernel rounds without bias, and each replay of a graph draws anew" *
          doctest::test_suite("ranks")) {
  on_each_schedule([] {
    on_ranks(1, [](const Rank& me) {
      constexpr std::size_t count = 1000;
      const Queue queue;
      // A quarter of the way from 1 to the next bf16, so rounding to the nearest always gives 1.
      const Tensor gradient(Values(count, 1 + 0x1p-9), DType::f32);
      Reducer reducer({{"w", {count}}}, me.backend(), {}, bucketing::BySize{},
                      precision::Native{StochasticBf16{}});
      const auto step = [&] {
        reducer.clear(queue);
        reducer.add(0, gradient.view, queue);
        reducer.finish(queue);
      };
      step();
      step();
      StepGraph graph(reducer, queue, step);
      Values last;
      for (int replay = 0; replay < 3; ++replay) {
        graph.replay(queue);
        const Values got = values_of(reducer.gradient(0), queue);
        const auto up = std::ranges::count(got, 1 + 0x1p-7);
        CHECK(up + std::ranges::count(got, 1.0) == count);
        CHECK(std::abs(up - 250) < 55);  // four standard deviations
        CHECK((got != last));
        last = got;
      }
    });
  });
}

}  // namespace
}  // namespace gpu
