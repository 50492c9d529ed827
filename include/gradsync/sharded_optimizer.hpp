#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "gradsync/core/update_rule.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {
namespace detail {
class OptimizerCore;
}  // namespace detail

/// Runs an `UpdateRule` on the shards that this rank owns, keeps their state, and gives every rank
/// the new values. A 16-bit parameter gets fp32 master weights, which follow any change that the
/// caller makes to its values. If the reducer is not sharded, each rank owns everything.
///
/// All calls come between the reducer's steps, from one thread at a time. A `UsageError` leaves
/// everything as it was. It can be moved, and keeps the reducer's memory alive.
class ShardedOptimizer {
 public:
  /// Collective. The parameters need their `data`. A frozen one gets state at its first update.
  ShardedOptimizer(ReducerBase& reducer, UpdateRule rule, Stream stream = {});
  ShardedOptimizer(ShardedOptimizer&&) noexcept;
  ShardedOptimizer& operator=(ShardedOptimizer&&) noexcept;
  ~ShardedOptimizer();

  /// Collective, once after `finish` and before `clear`: updates each parameter that has a
  /// gradient. It works through the buckets in the order of forward, and gathers each while it
  /// updates the next. The values are then ready for the host, or for work queued on `stream`.
  ///
  /// A step that was not reduced, or whose norm is not finite, changes nothing. On a GPU the host
  /// waits for that norm unless the rule is fused. Unless it is fused, the gradients are clipped
  /// and unscaled in place.
  void step(const UpdateOptions& options, Stream stream = {});

  /// How often a parameter has been updated: the same on every rank. It waits for the device.
  std::uint64_t step_count(ParamId id, Stream stream = {});

  /// The elements `reducer.shard(id)` of one of the rule's arrays, or with "master" of the master
  /// weights, ready for `stream`. Its data is null if this rank has no such elements.
  View state(ParamId id, std::string_view name, Stream stream = {});

  /// This rank's part of the state, by parameter name and element range, with the step counts, a
  /// version and checksums. It has neither the parameters' values nor the rule's settings. It is
  /// not collective, and waits for the device.
  std::vector<std::byte> save(Stream stream = {});

  /// Collective: goes on from one `save` by any number of ranks. `parts` are those ranks' bytes, in
  /// any order. Each rank needs only parts that cover its shards, and reads only the arrays that it
  /// needs. The parameters must have the same names, shapes and types, in any order. If anything
  /// does not fit on any rank, every rank gets a `UsageError`.
  void load(std::span<const std::span<const std::byte>> parts, Stream stream = {});

  void load(const std::vector<std::vector<std::byte>>& parts, Stream stream = {}) {
    load(std::vector<std::span<const std::byte>>(parts.begin(), parts.end()), stream);
  }

 private:
  std::unique_ptr<detail::OptimizerCore> core_;
};

}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/sharded_optimizer-inl.hpp"
#endif
