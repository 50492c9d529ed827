#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "gradsync/core/metric.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync {

class Trace;

/// What the ranks' gradients are combined into.
enum class Reduction : std::uint8_t {
  mean,           ///< Divided by the number of ranks that take part.
  weighted_mean,  ///< By `set_weight`. It adds one small exchange before a step's first bucket.
  sum,
};

/// Who decides when a bucket leaves.
enum class Launch : std::uint8_t {
  automatic,  ///< The reducer, as soon as the forecast allows.
  manual,     ///< The caller, with `launch`, `launch_ready` and `finish`.
};

/// What a rank that is out of data counts as.
enum class Joined : std::uint8_t {
  excluded,  ///< Weight 0: the mean is over the ranks that still have data.
  zeros,     ///< Weight 1 and no gradients: the divisor stays the number of ranks.
};

/// A reducer's settings. All but `launch`, `wait` and `trace` must be the same on every rank.
struct Options {
  Reduction reduction = Reduction::mean;
  Launch launch = Launch::automatic;
  /// Copy rank 0's parameter values to every rank at construction.
  bool broadcast_parameters = false;
  /// Run `check_replicas` at the end of every n-th step. 0 means never.
  std::uint64_t check_replicas_every = 0;
  WaitOptions wait{};
  /// Receives the events of each step. Ranks in one process may share one.
  std::shared_ptr<Trace> trace{};
  /// The length of `ReducerBase::block`, for padding at its end. With 0 it ends with its last
  /// parameter.
  std::size_t block_elements = 0;
  /// Each adds 8 bytes for each rank to the step record, and no exchange.
  std::vector<Metric> metrics{};
  /// For a loop that asks for the norm in every step: `finish` takes it, on shared memory while it
  /// sums. `norm` and `clip` then do not see what the caller changes in the gradients afterwards.
  bool measure_norm = false;
};

}  // namespace gradsync
