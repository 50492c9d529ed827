#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "gradsync/backend/any.hpp"
#include "gradsync/elastic/change.hpp"

namespace gradsync {

/// Memory that is equal on all ranks between two steps, such as an optimizer's moments.
struct ReplicatedState {
  std::string name;  ///< The same on every rank.
  View values;       ///< On the host, or on the backend's device. It must stay where it is.
};

/// Settings of `Elastic`. The callbacks run on the thread that called it, and must not call it.
struct ElasticOptions {
  /// With fewer ranks the job stops. The same on every rank.
  int min_ranks = 1;
  /// What a newcomer gets from a live rank, besides the parameters and the reducer's own state.
  std::vector<ReplicatedState> state{};
  /// For state of no fixed size: a live rank's `save` gives a newcomer's `load` its bytes.
  std::function<std::vector<std::byte>()> save{};
  std::function<void(std::span<const std::byte>)> load{};
  /// Called on every member when it has a new reducer, the first one included.
  std::function<void(const MembershipChange&)> on_change{};
  /// Makes the reducer's backend from the group's, as `backend::Nccl(std::move(host))` does.
  std::function<backend::Any(backend::Any host)> device_backend{};
  /// The number of a new job's first step, for one that starts from a checkpoint. Rank 0's counts.
  std::uint64_t first_step = 0;
};

}  // namespace gradsync
