#pragma once

// The C structs of an optimizer, as the C++ classes take them.

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/adamw.hpp"
#include "gradsync/adapter_access.hpp"
#include "gradsync/c_api/arguments.hpp"
#include "gradsync/c_api/backend_handle.hpp"

struct gradsync_optimizer {
  gradsync_optimizer(gradsync::ReducerBase& reducer, gradsync::UpdateRule rule, void* stream)
      : optimizer(reducer, std::move(rule), gradsync::Stream(stream)) {}

  std::uint64_t tag = gradsync::detail::c::kind_of(this).tag;
  gradsync::ShardedOptimizer optimizer;
  std::vector<std::byte> saved;  ///< The last that was given to the caller.
};

namespace gradsync::detail::c {

inline UpdateRule adamw_from(ReducerBase& reducer, const gradsync_adamw_options& given) {
  const auto beta = [](double value, double usual) {
    return value == 0 ? usual : (value == -1 ? 0 : value);
  };
  AdamWOptions options;
  options.beta1 = beta(given.beta1, options.beta1);
  options.beta2 = beta(given.beta2, options.beta2);
  if (given.epsilon != 0) options.epsilon = given.epsilon;
  options.weight_decay = given.weight_decay;
  if ((given.weight_decays != nullptr || given.rate_scales != nullptr) &&
      given.parameter_count != reducer.parameters().size()) {
    throw UsageError(cat("'parameter_count' is ", given.parameter_count, ", but the reducer has ",
                         reducer.parameters().size(), " parameters."));
  }
  const auto adjust = [&](ParamId id, const Parameter& /*parameter*/, AdamWOptions& own) {
    if (given.weight_decays != nullptr) own.weight_decay = given.weight_decays[id];
    if (given.rate_scales != nullptr) own.rate_scale = given.rate_scales[id];
  };
  const bool on_host = AdapterAccess(reducer).channel().device().memory() == Memory::host;
  return on_host ? adamw(reducer, options, adjust) : gpu_adamw(reducer, options, adjust);
}

/// Calls the caller's function for each shard.
class CallbackUpdate {
 public:
  CallbackUpdate(const gradsync_rule& rule, const ReducerBase& reducer)
      : rule_(rule), parameters_(reducer.parameters()), rank_(reducer.rank()) {}

  void operator()(std::span<const ShardUpdate> shards, const UpdateContext& context) {
    for (const ShardUpdate& shard : shards) {
      state_.clear();
      for (const View& array : shard.state) state_.push_back(array.data);
      const gradsync_shard_update shown{
          .struct_size = sizeof(gradsync_shard_update),
          .id = shard.id,
          .offset = shard.offset,
          .count = shard.weights.count,
          .gradient = shard.gradient.data,
          .weights = shard.weights.data,
          .values = shard.values.data,
          .state = state_.data(),
          .gradient_dtype = static_cast<int>(shard.gradient.dtype),
          .weights_dtype = static_cast<int>(shard.weights.dtype),
          .parameter_dtype = static_cast<int>(parameters_[shard.id].dtype),
          .last_in_bucket = &shard == &shards.back() ? 1 : 0,
          .step = shard.step,
          .device_step = shard.device_step,
          .squared_norm = context.squared_norm,
          .learning_rate = context.options.learning_rate,
          .max_norm = context.options.max_norm,
          .loss_scale = context.options.loss_scale,
          .stream = context.stream.as<void*>()};
      if (const int result = rule_.update(rule_.context, &shown)) {
        const std::string& name = parameters_[shard.id].name;
        throw AbortedError(
            cat("the update of ", quote(name), " returned ", result, " on rank ", rank_, "."),
            {.ranks = {rank_}, .parameters = {name}});
      }
    }
  }

 private:
  gradsync_rule rule_;
  std::span<const Parameter> parameters_;  ///< The optimizer keeps them alive.
  int rank_;
  std::vector<void*> state_;
};

inline UpdateRule rule_from(const ReducerBase& reducer, const gradsync_rule& given) {
  if (given.update == nullptr) refuse_null("update");
  UpdateRule rule{{}, CallbackUpdate(given, reducer), given.fused != 0};
  for (const char* name : array_of(given.state_names, given.state_count, "state_names")) {
    rule.state.emplace_back(&required(name, "state_names"));
  }
  return rule;
}

}  // namespace gradsync::detail::c
