#pragma once

// The bodies of adamw.hpp, which has the contracts.

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/adamw.hpp"
#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/device/host/adamw.hpp"

namespace gradsync {
namespace detail {

/// Each parameter's settings, checked.
inline std::vector<AdamWOptions> adamw_settings(const Model& model, const AdamWOptions& options,
                                                const AdjustAdamW& adjust) {
  std::vector<AdamWOptions> settings(model.size(), options);
  for (ParamId id = 0; id < model.size(); ++id) {
    const Parameter& parameter = model[id];
    AdamWOptions& own = settings[id];
    if (adjust) adjust(id, parameter, own);
    const auto require = [&](const char* name, double value, bool fits, const char* range) {
      if (is_finite(value) && value >= 0 && fits) return;
      refuse<UsageError>(parameter, "has ", name, " = ", value, ", but AdamW needs ", range, ".");
    };
    require("beta1", own.beta1, own.beta1 < 1, "at least 0 and less than 1");
    require("beta2", own.beta2, own.beta2 < 1, "at least 0 and less than 1");
    require("epsilon", own.epsilon, own.epsilon >= 1e-37, "a finite number of at least 1e-37");
    require("weight_decay", own.weight_decay, true, "a finite number of at least 0");
    require("rate_scale", own.rate_scale, true, "a finite number of at least 0");
    if (!adamw_takes(parameter.dtype, model.accumulation()[id])) {
      refuse<UsageError>(parameter, "is ", name_of(parameter.dtype), " and is summed in ",
                         name_of(model.accumulation()[id]),
                         ". AdamW needs the parameter's own type, or fp32 for 16-bit ones.");
    }
  }
  return settings;
}

GRADSYNC_INLINE UpdateRule adamw_rule(const ReducerBase& reducer, const AdamWOptions& options,
                                      const AdjustAdamW& adjust, AdamWKernel kernel) {
  const Model& model = Access::core(reducer)->model();
  std::vector<AdamWOptions> settings = adamw_settings(model, options, adjust);
  const std::uint64_t hash =
      Hash()
          .add(std::string_view(reinterpret_cast<const char*>(settings.data()),
                                settings.size() * sizeof(AdamWOptions)))
          .value();
  auto update = [settings = std::move(settings), memory = model.memory(),
                 kernel = std::move(kernel)](std::span<const ShardUpdate> shards,
                                             const UpdateContext& context) {
    for (const ShardUpdate& shard : shards) {
      if (shard.id >= settings.size() || shard.weights.memory != memory || shard.state.size() < 2 ||
          !adamw_takes(value_type(shard), shard.gradient.dtype)) {
        throw UsageError("this AdamW rule was made for another reducer, or has lost its state.");
      }
    }
    kernel(shards, settings, context);
  };
  return {{"exp_avg", "exp_avg_sq"},
          std::move(update),
          true,
          cat("AdamW, betas ", options.beta1, " and ", options.beta2, ", epsilon ", options.epsilon,
              ", weight decay ", options.weight_decay, ", adjusted to the checksum ",
              hash % 1'000'000'000)};
}

}  // namespace detail

GRADSYNC_INLINE UpdateRule adamw(const ReducerBase& reducer, const AdamWOptions& options,
                                 const AdjustAdamW& adjust) {
  if (detail::Access::core(reducer)->model().memory() != Memory::host) {
    throw UsageError("adamw works on host memory. On a GPU use cuda_adamw, from adamw.cuh.");
  }
  return detail::adamw_rule(
      reducer, options, adjust,
      [](std::span<const ShardUpdate> shards, std::span<const AdamWOptions> settings,
         const UpdateContext& context) {
        for (const ShardUpdate& shard : shards) {
          detail::run_adamw(shard, settings[shard.id], context);
        }
      });
}

}  // namespace gradsync
