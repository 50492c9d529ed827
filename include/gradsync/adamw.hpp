#pragma once

#include <functional>
#include <span>

#include "gradsync/core/adamw_options.hpp"
#include "gradsync/sharded_optimizer.hpp"

namespace gradsync {

/// AdamW as a fused rule, for a `ShardedOptimizer` on this `reducer`, whose memory is the host's.
/// Its state is "exp_avg" and "exp_avg_sq". Throws `UsageError`, which names the parameter, for
/// settings that are out of range. `cuda_adamw`, in adamw.cuh, is the same on a GPU.
UpdateRule adamw(const ReducerBase& reducer, const AdamWOptions& options = {},
                 const AdjustAdamW& adjust = {});

namespace detail {

/// The host's loop or a GPU's kernel. The settings are by parameter id.
using AdamWKernel = std::function<void(std::span<const ShardUpdate>, std::span<const AdamWOptions>,
                                       const UpdateContext&)>;

/// Checks the settings, and makes the rule of a kernel for the reducer's kind of memory.
UpdateRule adamw_rule(const ReducerBase& reducer, const AdamWOptions& options,
                      const AdjustAdamW& adjust, AdamWKernel kernel);

}  // namespace detail
}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/adamw-inl.hpp"
#endif
