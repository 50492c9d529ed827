#include <gradsync/checkpoint.hpp>
#include <gradsync/step_graph.cuh>
#include <limits>

#include "support/gpu_model.hpp"
#include "support/summing_wire.hpp"

namespace gpu {
namespace {

void step_with(ReducerBase& reducer, const Tensor& gradient, Stream stream) {
  reducer.clear(stream);
  for (ParamId id = layers; id-- > 0;) reducer.add(id, gradient.view, stream);
  reducer.finish(stream);
}

TEST_CASE("wire state on the device and on the host skips a NaN, and is saved and restored" *
          doctest::test_suite("ranks")) {
  for (const bool on_host : {false, true}) {
    on_each_schedule([&] {
      on_ranks(2, [&](const Rank& me) {
        const Queue queue;
        const auto make = [&] {
          wire::Any wire = support::Summing{false};
          if (on_host) wire = support::CountingOnHost{};
          return reducer_on(me.backend(), {.precision = precision::Native{std::move(wire)}});
        };
        const Tensor good(Values(width, 3), DType::f32);
        const Tensor bad(Values(width, std::numeric_limits<double>::quiet_NaN()), DType::f32);
        AnyReducer first = make();
        step_with(first, good, queue);
        step_with(first, me.rank == 0 ? bad : good, queue);
        step_with(first, good, queue);
        AnyReducer second = make();
        restore_state(second, save_state(first, queue), Restore::all, queue);
        step_with(second, good, queue);
        check_all(second.gradient(1), on_host ? 9 : 109, queue);
      });
    });
  }
}

TEST_CASE("replays advance wire state on the device, and state on the host cannot be captured") {
  once([] {
    on_ranks(1, [](const Rank& me) {
      const Queue queue;
      const Tensor gradient(Values(width, 3), DType::f32);
      const auto warm = [&](wire::Any wire) {
        auto reducer = reducer_on(me.backend(), {.precision = precision::Native{std::move(wire)}});
        for (int step = 0; step < 2; ++step) step_with(reducer, gradient, queue);
        return reducer;
      };
      AnyReducer counting = warm(support::CountingOnHost{});
      check_throws<UsageError>("state on the host", [&] { StepGraph(counting, queue, [] {}); });

      AnyReducer reducer = warm(support::Summing{});
      StepGraph graph(reducer, queue, [&] { step_with(reducer, gradient, queue); });
      for (int step = 0; step < 3; ++step) graph.replay(queue);
      check_all(reducer.gradient(0), 115, queue);
      const auto saved = save_state(reducer, queue);
      check_throws<UsageError>("graph", [&] { restore_state(reducer, saved); });
    });
  });
}

#ifdef GRADSYNC_SIMULATED
TEST_CASE("wire state on the device makes the host wait for nothing in a steady step") {
  once([] {
    on_ranks(1, [](const Rank& me) {
      const Queue queue;
      const Tensor gradient(Values(width, 3), DType::f32);
      auto reducer = reducer_on(me.backend(), {.precision = precision::Native{support::Summing{}}});
      for (int step = 0; step < 2; ++step) step_with(reducer, gradient, queue);
      const sim::Counts before = sim::counts(0);
      step_with(reducer, gradient, queue);
      CHECK(sim::counts(0).syncs == before.syncs);
      CHECK(sim::counts(0).allocations == before.allocations);
    });
  });
}
#endif

}  // namespace
}  // namespace gpu
