#pragma once

// The checks when a reducer is built: of its parameters and policies, and that all ranks agree.

#include <string>
#include <utility>
#include <vector>

#include "gradsync/core/options.hpp"
#include "gradsync/detail/comm/step_protocol.hpp"
#include "gradsync/detail/plan/block_layout.hpp"
#include "gradsync/detail/reducer/composition.hpp"
#include "gradsync/detail/reducer/step_metrics.hpp"
#include "gradsync/version.hpp"

namespace gradsync::detail {

/// The checks of `Composition`, for policies that were chosen at run time.
inline void check_pairs(const Policies& policies, const Channel& channel) {
  const WireTraits wire = policies.precision.wire.traits();
  const bool sharded = policies.bucketing.sharded();
  if (sharded && (!wire.shardable || wire.whole_tensors)) {
    throw UsageError(
        cat("sharded bucketing needs a shardable wire, and ", quote(wire.name), " is not."));
  }
  if ((sharded || wire.needs_slices) && !channel.moves_slices()) {
    throw UsageError(cat(sharded ? "sharded bucketing" : "the wire " + quote(wire.name),
                         " needs a backend with reduce_scatter, all_gather and all_to_all."));
  }
  if (wire.host_only && channel.device().memory() != Memory::host) {
    throw UsageError(cat("the wire ", quote(wire.name), " works only on host memory."));
  }
}

/// The traits that decide which collectives run, and on what.
inline std::string traits_text(const WireTraits& traits) {
  return cat("a wire with the alignment ", traits.alignment,
             traits.error_feedback ? ", error_feedback" : "", traits.repairs ? ", repairs" : "",
             traits.fixed_buckets ? ", fixed_buckets" : "",
             traits.whole_tensors ? ", whole_tensors" : "");
}

inline std::vector<std::string> shared_settings(const Options& options, const Policies& policies) {
  return {cat("gradsync version ", GRADSYNC_VERSION),
          cat("the reduction ", name_of_reduction(options.reduction)),
          cat("broadcast_parameters ", options.broadcast_parameters ? "on" : "off"),
          cat("check_replicas_every ", options.check_replicas_every),
          cat("block_elements ", options.block_elements),
          cat("measure_norm ", options.measure_norm ? "on" : "off"),
          wire_text(policies.precision.wire.traits().name, policies.precision.wire.settings()),
          traits_text(policies.precision.wire.traits()),
          cat(policies.bucketing.sharded() ? "sharded" : "unsharded", " bucketing",
              settings_text(policies.bucketing.settings())),
          "an unused-parameter policy" + settings_text(policies.unused.settings())};
}

/// What the unused-parameter policy does to each parameter, so that ranks can compare policies.
inline std::vector<std::string> sample_verdicts(const Model& model, const unused::Any& policy) {
  std::vector<std::string> facts;
  for (const std::uint64_t steps_unused : {0U, 1U}) {
    std::size_t filled = 0;
    std::size_t rejected = 0;
    for (ParamId id = 0; id < model.size(); ++id) {
      const Verdict verdict = policy.judge({id, model[id], 0, steps_unused});
      filled += verdict == Verdict::zero_fill ? 1 : 0;
      rejected += verdict == Verdict::reject ? 1 : 0;
    }
    facts.push_back(cat("an unused-parameter policy that fills ", filled, " and rejects ", rejected,
                        " parameters that ",
                        steps_unused == 0 ? "only some ranks use" : "no rank uses"));
  }
  return facts;
}

/// Collective: checks what a reducer is built from, and that all ranks were given the same.
inline Model agreed_model(std::vector<Parameter> parameters, const Options& options,
                          const Policies& policies, Channel& channel) {
  Model model;
  std::vector<std::string> facts;
  run_or_throw_on_all(channel, [&] {
    check_pairs(policies, channel);
    std::vector<DType> accumulation;
    accumulation.reserve(parameters.size());
    for (const Parameter& parameter : parameters) {
      accumulation.push_back(policies.precision.accumulation_type(parameter.dtype));
    }
    model = Model(std::move(parameters), std::move(accumulation), channel.device().memory());
    for (ParamId id = 0; policies.bucketing.sharded() && id < model.size(); ++id) {
      model.add_shards(policies.bucketing.shards_of(id, model[id], channel.size()), channel.size());
    }
    (void)block_layout(model, options.block_elements);
    facts = sample_verdicts(model, policies.unused);
    for (std::string& metric : StepMetrics::describe(options.metrics)) {
      facts.push_back(std::move(metric));
    }
    if (options.broadcast_parameters) model.require_values("broadcast_parameters");
    if (options.check_replicas_every > 0) model.require_values("check_replicas_every");
  });
  require_same(channel, manifest_of(shared_settings(options, policies)));
  require_same(channel, manifest_of(model));
  require_same(channel, manifest_of(std::move(facts)));
  return model;
}

}  // namespace gradsync::detail
