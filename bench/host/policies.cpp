// Each policy's step against the step of the defaults, on shared memory, gradients handed over.

#include "contest.hpp"

namespace bench {
namespace {

struct Variant {
  bucketing::Any bucketing{};
  precision::Any precision{};
  unused::Any unused{};
  Options options{};
  DType dtype = DType::f32;
  bool clips = false;
};

bucketing::Groups groups_of_twenty(std::size_t parameters) {
  bucketing::Groups policy;
  for (std::size_t done = 0; done < parameters; ++done) {
    if (done % 20 == 0) policy.groups.emplace_back();
    policy.groups.back().push_back(parameters - 1 - done);
  }
  return policy;
}

void policies(benchmark::State& state) {
  const std::string set = "resnet50";
  const Tensors fp32(read_set(set), DType::f32, own_value());
  const Tensors bf16(read_set(set), DType::bf16, own_value());
  Contest contest(set);
  std::vector<std::string> names;
  const auto enter = [&](const std::string& name, Variant variant) {
    const auto reducer = std::make_shared<AnyReducer>(
        read_set(set, variant.dtype), shared_memory(), variant.options,
        std::move(variant.bucketing), std::move(variant.precision), std::move(variant.unused));
    const Tensors* gradients = variant.dtype == DType::f32 ? &fp32 : &bf16;
    contest.enter(name, [reducer, gradients, clips = variant.clips] {
      return handed_over_step(*reducer, *gradients, [&] {
        // Just under the norm, so that every element is scaled and the values can be checked.
        if (clips) reducer->clip(0.999 * reducer->norm().value);
      });
    });
    names.push_back(name);
  };

  enter("defaults", {});
  enter("policy_by_arrival", {.bucketing = bucketing::ByArrival()});
  enter("policy_groups", {.bucketing = groups_of_twenty(fp32.size())});
  enter("policy_sharded", {.bucketing = bucketing::Sharded<>()});
  enter("policy_native_bf16", {.dtype = DType::bf16});
  enter("policy_main_grad", {.precision = precision::MainGrad<>(), .dtype = DType::bf16});
  enter("policy_wire_bf16", {.precision = precision::Native<wire::Bf16>()});
  enter("policy_wire_fp16", {.precision = precision::Native<wire::Fp16>()});
  enter("policy_wire_int8", {.precision = precision::Native<wire::Int8>()});
  enter("policy_zero_fill", {.unused = unused::ZeroFill()});
  enter("policy_forbid", {.unused = unused::Forbid()});
  enter("policy_weighted", {.options = {.reduction = Reduction::weighted_mean}});
  enter("policy_clipped", {.clips = true});
  enter("policy_clipped_measured", {.options = {.measure_norm = true}, .clips = true});
  contest.run(state);
  for (std::size_t i = 1; i < names.size(); ++i) contest.compare(names[i], names[i], "defaults");
}

BENCHMARK(policies)->Iterations(11);

}  // namespace
}  // namespace bench
