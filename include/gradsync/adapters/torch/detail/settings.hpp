#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "gradsync/adapters/torch/detail/front_end.hpp"
#include "gradsync/adapters/torch/detail/pass.hpp"
#include "gradsync/adapters/torch/detail/profiled_wire.hpp"
#include "gradsync/adapters/torch/detail/whole_buckets.hpp"
#include "gradsync/bucketing/by_arrival.hpp"

namespace gradsync::detail::autograd {

/// How an `AutogradReducer` is set up.
struct Settings {
  Options options{};
  GradientMode mode = GradientMode::view;
  bucketing::Any bucketing = bucketing::ByArrival{};
  wire::Any wire{};
  /// If set, a step gives each rank only its shard of each gradient. For each of the caller's
  /// parameters it has the bounds of a `ShardedTensor`. `FrontEnd::after_step` must call
  /// `take_shards`, since the rest of a gradient is not valid.
  std::vector<std::vector<std::size_t>> shard_bounds{};
  /// The wire is a communication hook, on a channel that others use too. So its collectives need an
  /// order among theirs, and its buckets wait for each parameter that is in the pass's graph.
  bool shares_its_channel = false;
  /// Set if the hook cannot take late parts. The wire shares it.
  std::shared_ptr<WholeBuckets> whole_buckets{};
  /// Called after each of the reducer's steps, before its result is shown, with the sparse tables
  /// and this rank's weight. The hook gets the buckets that it has not had, and completes them all.
  std::function<void(ReducerBase&, std::span<const NamedTensor>, double)> finish_hook{};
  /// The sparse gradients go through `finish_hook`, and not through `SparseTables`.
  bool hook_takes_tables = false;
  /// Set if the wire is a `ProfiledWire`, which shares it.
  std::shared_ptr<StepProfiler> profiler{};
  /// `Launch::manual` comes from `overlap=False`, and is logged like any other lack of overlap.
  bool warns_of_manual_launch = false;
  /// The reducer's ranks in the job's numbering, ascending. If empty, its own numbers.
  std::vector<int> ranks{};
  FrontEnd front_end{};
};

}  // namespace gradsync::detail::autograd
