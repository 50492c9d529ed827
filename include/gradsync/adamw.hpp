#pragma once

#include <vector>

#include "gradsync/core/adamw_options.hpp"
#include "gradsync/sharded_optimizer.hpp"

namespace gradsync {

/// AdamW as a fused rule, for a `ShardedOptimizer` on this `reducer`, whose memory is the host's.
/// Its state is "exp_avg" and "exp_avg_sq". Throws `UsageError`, which names the parameter, for
/// settings that are out of range. `cuda_adamw`, in adamw.cuh, is the same on a GPU.
UpdateRule adamw(const ReducerBase& reducer, const AdamWOptions& options = {},
                 const AdjustAdamW& adjust = {});

namespace detail {

/// Each parameter's settings, checked.
std::vector<AdamWOptions> adamw_settings(const ReducerBase& reducer, const AdamWOptions& options,
                                         const AdjustAdamW& adjust);

/// The rule, for the `update(shards, settings, context)` that works on `memory`.
template <class Update>
UpdateRule adamw_rule(const ReducerBase& reducer, const AdamWOptions& options,
                      const AdjustAdamW& adjust, Memory memory, Update update) {
  return {
      {"exp_avg", "exp_avg_sq"},
      [settings = adamw_settings(reducer, options, adjust), memory, update](
          std::span<const ShardUpdate> shards, const UpdateContext& context) {
        for (const ShardUpdate& shard : shards) {
          if (shard.id < settings.size() && shard.weights.memory == memory &&
              shard.state.size() >= 2)
            continue;
          throw UsageError("this AdamW rule was made for another reducer, or has lost its state.");
        }
        update(shards, std::span(settings), context);
      },
      true};
}

}  // namespace detail
}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/adamw-inl.hpp"
#endif
