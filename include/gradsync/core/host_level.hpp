#pragma once

// What gradsync's own backends tell the reducer of hosts, so that it can keep work within one.

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradsync/core/backend.hpp"

namespace gradsync::detail {

/// A collective among some ranks, which ascend. `bounds` has a slice for each of them.
struct SubgroupCall {
  enum class Kind : std::uint8_t { reduce_scatter, all_gather, all_to_all };
  Kind kind;
  std::span<const int> ranks;
  View view;  ///< `all_to_all` only reads it.
  Bounds bounds;
  double scale = 1;
  View receive{};
};

/// Makes the call on an object whose slicing collectives take their ranks first.
template <class Collectives>
void dispatch(const SubgroupCall& call, Collectives& run, Watch& watch) {
  const auto& [kind, ranks, view, bounds, scale, receive] = call;
  switch (kind) {
    case SubgroupCall::Kind::reduce_scatter:
      return run.reduce_scatter(ranks, view, bounds, scale, watch);
    case SubgroupCall::Kind::all_gather: return run.all_gather(ranks, view, bounds, watch);
    case SubgroupCall::Kind::all_to_all: return run.all_to_all(ranks, view, bounds, receive, watch);
  }
}

/// Whether a backend's `run_among(SubgroupCall, Watch&)` exists and works.
template <class B>
bool slices_subgroups(B& backend) {
  if constexpr (requires { backend.slices_subgroups(); }) return backend.slices_subgroups();
  return requires(const SubgroupCall& call, Watch& watch) { backend.run_among(call, watch); };
}

/// Where a rank runs. The ranks that have one `sender` number, one on each host, exchange their
/// part of the data across hosts.
struct RankPlace {
  std::size_t host = 0;
  int sender = 0;  ///< The local rank that sends for it.
};

/// The ranks of one host, which map each other's memory from `allocate`. `sum` and `share` wait for
/// nobody: a collective comes before them, and `barrier` after them.
class HostLevel {
 public:
  HostLevel() = default;
  HostLevel(const HostLevel&) = delete;
  HostLevel& operator=(const HostLevel&) = delete;
  virtual ~HostLevel() = default;

  [[nodiscard]] virtual std::size_t hosts() const noexcept = 0;
  [[nodiscard]] virtual RankPlace place_of(int rank) const noexcept = 0;
  /// The ranks with which this one exchanges across hosts, by host. Empty if it is no sender.
  [[nodiscard]] virtual std::span<const int> cross_host_ranks() const noexcept = 0;
  /// A hash of where in shared memory the views lie, or 0 if one does not.
  [[nodiscard]] virtual std::uint64_t location(std::span<const View> views) const = 0;

  /// Each view becomes `scale` times its sum over this host: on this rank, or with `shared` on all.
  virtual void sum(std::span<const View> views, double scale, bool shared, Rounding rounding) = 0;
  /// Copies the views to the other ranks of this host.
  virtual void share(std::span<const View> views) = 0;
  /// Every rank of every host calls it. `bytes_read` is what the neighbours' sums have read here.
  virtual void barrier(std::size_t bytes_read, Watch& watch) = 0;
  virtual void run_among(const SubgroupCall& call, Watch& watch) = 0;
};

}  // namespace gradsync::detail
