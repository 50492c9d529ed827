#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "gradsync/core/device.hpp"
#include "gradsync/core/view.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync {

/// `size() + 1` ascending element offsets, from 0: rank `r` owns `[bounds[r], bounds[r + 1])`.
using Bounds = std::span<const std::size_t>;

/// One rank's end of a private channel. All ranks make the same calls with the same sizes, in the
/// same order, one at a time but not always from the same thread. Only `abort` may follow a call
/// that threw, or `roll_call` and then `abort`.
///
/// On the host a data collective blocks until it is complete and no peer touches this rank's
/// memory. On a GPU it is queued on `stream()`. Every wait polls `Watch::check`. A wait throws
/// `PeerError` once a peer has aborted, and `TimeoutError` once a peer has called the roll.
///
/// - `all_reduce(views, scale, watch)`: each view becomes `scale` times its sum over the ranks,
///   with the same bits on every rank. The views have one floating-point dtype.
/// - `broadcast(view, root, watch)`: copies the root's bytes.
/// - `combine_bits(words, watch)`: the control channel. It ORs host memory over the ranks, in
///   place, and should not wait for queued device work.
/// - `abort(reason)`: tells the peers that this rank is gone. It neither blocks nor throws.
///
/// Optional members:
/// - `open(watch)`: collective set-up, called first. `rank`, `size` and `device` work before it.
/// - `Buffer allocate(bytes, watch)`: collective; memory on which collectives are fastest, and
///   which stays alive while a failed collective may touch it. If it throws `ResourceError` on some
///   ranks, the channel stays usable.
/// - `poll()`: throws what a wait would, if a peer has aborted or called the roll. It does not
///   block. Only `SharedMemory` calls it, on a `SubgroupBackend`.
/// - `bool moves_slices()`, `bool sums_subgroups()`: for a backend that has the members of a
///   `SlicingBackend` or `SubgroupBackend` but knows only at run time whether they work, as `Any`
///   and a wrapper around it do.
/// - `std::vector<int> roll_call()`: after a timeout, the ranks that are not waiting too, in 1.5 s.
/// - `std::size_t total_bytes_sent()`: what this rank has sent in all data collectives so far.
///   Without it, slices are taken to go straight to their owners, and results and broadcasts
///   straight to each peer.
/// - `Stream stream()`, `check(watch)`, `drain(watch)`: for a backend that queues. `check` throws
///   if queued work has failed, and `drain` also waits for that work, for which a peer's abort may
///   show only as a timeout.
template <class B>
concept CollectiveBackend = requires(B& backend, std::span<const View> views, View view,
                                     std::span<std::uint64_t> words, Watch& watch) {
  { backend.rank() } -> std::convertible_to<int>;
  { backend.size() } -> std::convertible_to<int>;
  { backend.device() } -> std::convertible_to<Device&>;
  backend.all_reduce(views, 1.0, watch);
  backend.broadcast(view, 0, watch);
  backend.combine_bits(words, watch);
  backend.abort(std::string_view());
} && std::move_constructible<B>;

/// A backend that also moves slices, as sharding and the narrow wires need. Slices may differ in
/// length, and may be empty.
///
/// - `reduce_scatter(view, bounds, scale, watch)`: this rank's slice becomes `scale` times its sum.
///   The rest of the view is left unspecified.
/// - `all_gather(view, bounds, watch)`: each slice is copied from its owner, in place.
/// - `all_to_all(send, bounds, receive, watch)`: `receive` gets this rank's slice of each rank's
///   `send`, one after the other in rank order.
template <class B>
concept SlicingBackend =
    CollectiveBackend<B> && requires(B& backend, View view, Bounds bounds, Watch& watch) {
      backend.reduce_scatter(view, bounds, 1.0, watch);
      backend.all_gather(view, bounds, watch);
      backend.all_to_all(ConstView(), bounds, view, watch);
    };

/// A backend that can sum among some of its ranks, as shared memory across hosts needs.
/// `all_reduce_among(ranks, views, scale, watch)` is called by just those ranks, which ascend.
/// Disjoint sets of ranks may call it at the same time.
template <class B>
concept SubgroupBackend =
    CollectiveBackend<B> &&
    requires(B& backend, std::span<const int> ranks, std::span<const View> views, Watch& watch) {
      backend.all_reduce_among(ranks, views, 1.0, watch);
    };

namespace detail {

/// Whether `bounds` are `Bounds` for this many ranks, and lie within `view`.
inline bool bounds_fit(ConstView view, Bounds bounds, int ranks) noexcept {
  return std::cmp_equal(bounds.size(), ranks + 1) && bounds.front() == 0 &&
         bounds.back() <= view.count && std::is_sorted(bounds.begin(), bounds.end());
}

/// Whether a backend has a capability. One that is chosen at run time has the members in any case,
/// and says so itself.
template <class B>
bool moves_slices(B& backend) {
  if constexpr (requires { backend.moves_slices(); }) return backend.moves_slices();
  return SlicingBackend<B>;
}
template <class B>
bool sums_subgroups(B& backend) {
  if constexpr (requires { backend.sums_subgroups(); }) return backend.sums_subgroups();
  return SubgroupBackend<B>;
}

}  // namespace detail

/// The part of `view` that `rank` owns.
template <class Void>
BasicView<Void> slice_of(BasicView<Void> view, Bounds bounds, int rank) noexcept {
  const auto index = static_cast<std::size_t>(rank);
  return view.slice(bounds[index], bounds[index + 1] - bounds[index]);
}

}  // namespace gradsync
