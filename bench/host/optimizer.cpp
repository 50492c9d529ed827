// The fused AdamW against its memory traffic, and a sharded step against a replicated one.

#include "baselines.hpp"
#include "contest.hpp"
#include "gradsync/adamw.hpp"

namespace bench {
namespace {

/// The reads and writes of AdamW, with one addition for each.
BENCH_VECTORISED void bare_update(const float* __restrict gradient, float* __restrict mean,
                                  float* __restrict square, float* __restrict weights,
                                  std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    mean[i] += gradient[i];
    square[i] += gradient[i];
    weights[i] += gradient[i];
  }
}

/// With constant gradients, each update of AdamW lowers a weight by the learning rate.
struct Trained {
  Trained(const std::string& set, DType dtype, bucketing::Any bucketing)
      : weights(read_set(set), dtype, 100),
        gradients(read_set(set), dtype, own_value()),
        reducer(with_values(read_set(set, dtype)), shared_memory(), {}, std::move(bucketing),
                precision::MainGrad<>()),
        optimizer(reducer, adamw(reducer)) {}

  [[nodiscard]] std::vector<Parameter> with_values(std::vector<Parameter> model) const {
    for (ParamId id = 0; id < model.size(); ++id) model[id].data = weights[id].data;
    return model;
  }

  double step() {
    const double seconds = handed_over_step(reducer, gradients, [&] { optimizer.step({2, 1}); });
    expected -= 2;
    for (ParamId id = 0; id < weights.size(); ++id) require_value(weights[id], expected);
    return seconds;
  }

  Tensors weights;
  Tensors gradients;
  AnyReducer reducer;
  ShardedOptimizer optimizer;
  float expected = 100;
};

void optimizer(benchmark::State& state) {
  const std::string set = "resnet50";
  Contest contest(set);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const bool sharded : {false, true}) {
      const auto trained = std::make_shared<Trained>(
          set, dtype, sharded ? bucketing::Any(bucketing::Sharded<>()) : bucketing::Any());
      contest.enter(detail::cat(sharded ? "sharded_" : "replicated_", name_of(dtype)),
                    [trained] { return trained->step(); });
    }
  }

  const auto array = [&] { return Tensors(read_set(set), DType::f32, 1); };
  const std::array arrays{array(), array(), array(), array()};
  const auto floats = [&](std::size_t i) { return arrays.at(i).flat().as<float>().data(); };
  const std::array moments{arrays[1].flat(), arrays[2].flat()};
  const double one = 1;
  const ShardUpdate whole{0, 0, arrays[0].flat(), arrays[3].flat(), {}, moments, 1, &one};
  const UpdateRule rule = adamw(AnyReducer({{"flat", {1}}}, backend::Threads()));
  contest.enter("adamw",
                [&] { return seconds_together([&] { rule.update({&whole, 1}, {{1}, &one}); }); });
  contest.enter("bare_update", [&] {
    return seconds_together(
        [&] { bare_update(floats(0), floats(1), floats(2), floats(3), whole.weights.count); });
  });

  contest.run(state);
  contest.compare("adamw_vs_floor", "adamw", "bare_update");
  contest.compare("sharding_gain_fp32", "replicated_fp32", "sharded_fp32");
  contest.compare("sharding_gain_bf16", "replicated_bf16", "sharded_bf16");
}

BENCHMARK(optimizer)->Iterations(11);

}  // namespace
}  // namespace bench
