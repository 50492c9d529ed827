#include "gradsync/adamw.cuh"
#include "gradsync/step_graph.cuh"
#include "support/gpu_model.hpp"
#include "support/optimizer_property.hpp"

namespace gpu {
namespace {

TEST_CASE("a sharded optimizer on NCCL follows an unsharded fp64 one" *
          doctest::test_suite("ranks")) {
  support::optimizing::check_optimizer_property(
      6,
      [](int ranks, const auto& body) {
        once([&] {
          on_ranks(ranks, [&](const Rank& me) {
            const std::array<Queue, 2> queues;
            body(me.backend(), std::array<Stream, 2>{queues[0], queues[1]});
          });
        });
      },
      cuda_adamw);
}

TEST_CASE("AdamW's kernel covers several tiles and more shards than one launch takes") {
  once([] {
    on_ranks(1, [](const Rank& me) {
      constexpr std::size_t longest = (2 * detail::gpu::AdamWBody::tile_length) + 5;
      const Tensor ones(Values(longest, 1), DType::bf16);
      const Tensor values(Values(longest + 131, 2), DType::bf16);
      std::vector<Parameter> model;
      for (ParamId id = 0; id <= 130; ++id) {
        model.push_back({"w" + std::to_string(id),
                         {static_cast<std::int64_t>(id < 130 ? 1 : longest)},
                         DType::bf16,
                         Memory::cuda,
                         values.view.slice(id, 1).data});
      }
      AnyReducer reducer(model, me.backend());
      check_throws<UsageError>("use cuda_adamw", [&] { adamw(reducer); });
      ShardedOptimizer optimizer(reducer, cuda_adamw(reducer));
      for (ParamId id = model.size(); id-- > 0;) {
        reducer.add(id, ones.view.slice(0, model[id].count()), {}, ones.memory);
      }
      reducer.finish();
      optimizer.step({0.5});
      Values wanted(longest + 130, 1.5);
      wanted.push_back(2);  // past the last parameter
      CHECK(values_of(values.view) == wanted);
    });
  });
}

TEST_CASE("replays of a captured optimizer step count their updates, and skip an overflow" *
          doctest::test_suite("ranks")) {
  once([] {
    on_ranks(2, [](const Rank& me) {
      const Queue queue;
      const Tensor values(Values(width, 4), DType::f32);
      const Tensor gradient(Values(width, 1), DType::f32);
      AnyReducer reducer({{"w", {width}, DType::f32, Memory::cuda, values.view.data}}, me.backend(),
                         {}, bucketing::Sharded{bucketing::BySize{}, bucketing::even_shards});
      ShardedOptimizer optimizer(reducer, cuda_adamw(reducer), queue);
      const auto step = [&] {
        reducer.add(0, gradient.view, queue);
        reducer.finish(queue);
        optimizer.step({0.5}, queue);
        reducer.clear(queue);
      };
      step();
      StepGraph graph(reducer, queue, step);
      for (const double value : {1.0, std::numeric_limits<double>::infinity(), 1.0}) {
        fill(gradient.view, value, queue);
        graph.replay(queue);
      }
      CHECK(optimizer.step_count(0, queue) == 3);
      check_all(values.view, 2.5, queue, 1e-5);
    });
  });
}

}  // namespace
}  // namespace gpu
