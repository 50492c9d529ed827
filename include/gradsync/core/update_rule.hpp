#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "gradsync/core/parameter.hpp"

namespace gradsync {

/// The arguments of one `ShardedOptimizer::step`. Ranks whose arguments differ get a
/// `MismatchError`.
struct UpdateOptions {
  /// For the rule. It is finite and not negative.
  double learning_rate;
  /// If positive, the gradients are scaled down to this norm, which is without the loss scale.
  double max_norm = 0;
  /// A factor that the gradients still have, because `set_loss_scale` was not told of it.
  double loss_scale = 1;
};

/// This rank's shard of one parameter, which an `UpdateRule` is to update. All views have the
/// shard's length, and are in the reducer's kind of memory.
struct ShardUpdate {
  ParamId id = 0;
  std::size_t offset = 0;  ///< Of the shard, in the parameter.
  /// In the accumulation type. Unless the rule is fused, it is clipped and has no loss scale.
  ConstView gradient{};
  /// What to update: the parameter's values, or if those have 16 bits, the fp32 master weights.
  View weights{};
  /// The 16-bit values, for a fused rule. Its data is null if there are no master weights.
  View values{};
  /// One for each name in `UpdateRule::state`, of the type of `weights`. They begin as zeros.
  std::span<const View> state{};
  /// The number of this update among the parameter's own, from 1. A fused rule on a GPU gets 0.
  std::uint64_t step = 0;
  /// The same number in device memory, for any rule.
  const double* device_step = nullptr;
};

/// What the shards of one step have in common.
struct UpdateContext {
  UpdateOptions options;
  /// In device memory: that of all ranks' gradients, before clipping and with `options.loss_scale`.
  const double* squared_norm = nullptr;
  Stream stream{};  ///< On a GPU, queue the update here.
};

/// An optimizer's arithmetic. `adamw` makes one.
struct UpdateRule {
  /// The names of the arrays that it keeps for each shard, such as "momentum".
  std::vector<std::string> state{};

  /// Updates the shards that one bucket needs, on the caller's thread. The reducer refuses calls
  /// meanwhile. If it throws, some shards are updated and others are not, so the reducer fails.
  std::function<void(std::span<const ShardUpdate>, const UpdateContext&)> update{};

  /// A fused rule saves three passes over memory, and the host's wait for a GPU, by doing this:
  /// - It writes nothing unless `*squared_norm` is finite. On a GPU it is called in either case.
  /// - It divides the gradient by `loss_scale`, and clips it by `sqrt(*squared_norm) / loss_scale`.
  /// - It replaces a master weight that does not round to its element of `values` by that element,
  ///   which the caller has changed. It stores the new weights in `values` too.
  bool fused = false;

  /// Its settings in words, which must be the same on every rank.
  std::string settings{};
};

}  // namespace gradsync
