#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/shm/host_map.hpp"
#include "gradsync/backend/detail/shm/staged_collectives.hpp"
#include "gradsync/backend/detail/traffic.hpp"
#include "gradsync/core/host_level.hpp"

namespace gradsync::detail {

/// The part of `backend::SharedMemory` that stays within a host, and its account of failures.
class SharedHost final : public HostLevel {
 public:
  /// The inner backend's calls that a `HostLevel` needs.
  struct Inner {
    std::function<void(const SubgroupCall&, Watch&)> run_among;
    std::function<void()> poll;
  };

  SharedHost(Buffer control, HostMap map, PeerProcesses processes)
      : map_(std::move(map)),
        group_(std::move(control), map_.neighbours, map_.local_rank, std::move(processes)) {}

  [[nodiscard]] const HostMap& map() const noexcept { return map_; }
  [[nodiscard]] HostGroup& group() noexcept { return group_; }
  /// What neighbours have read here, and what this rank has written to them.
  [[nodiscard]] std::size_t bytes_sent() const noexcept { return bytes_sent_; }
  [[nodiscard]] bool failed_at_barrier() const noexcept { return failed_at_barrier_; }
  /// What a collective has failed of.
  [[nodiscard]] std::optional<Departure>& departure() noexcept { return departure_; }
  void set_inner(Inner inner) noexcept { inner_ = std::move(inner); }

  /// Runs one collective of all ranks. Its waits, those of the inner backend too, end if a rank of
  /// this host is gone.
  template <class Call>
  void collective(Watch& watch, Call call) {
    try {
      attend(watch, call);
    } catch (const MismatchError&) {
      group_.attendance().count_collective();  // every rank is about to find the same
      throw;
    }
    group_.attendance().count_collective();
  }

  // The collectives of a job that has one host

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    CallSignature call = group_.sign(1, views);
    const std::size_t bytes = total_bytes(views);
    in_place_or_staged(
        call, views, staged_.sums_alone(bytes), watch,
        [&](auto peers) { group_.collectives().all_reduce(peers, views, scale); },
        [&] { staged_.all_reduce(call.call, views, scale, watch); });
    bytes_sent_ += sent_by_all_reduce(bytes, group_.size());
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    const CallSignature call = group_.sign(2, {&view, 1}, bounds);
    in_place_or_staged(
        call, {&view, 1}, staged_.slices_faster(view), watch,
        [&](auto peers) { group_.collectives().reduce_scatter(peers, view, bounds, scale); },
        [&] { staged_.reduce_scatter(call.call, view, bounds, scale, watch); });
    bytes_sent_ += sent_to_owners(view, bounds, map_.local_rank);
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    const CallSignature call = group_.sign(3, {&view, 1}, bounds);
    in_place_or_staged(
        call, {&view, 1}, staged_.slices_faster(view), watch,
        [&](auto peers) { group_.collectives().all_gather(peers, view, bounds); },
        [&] { staged_.all_gather(call.call, view, bounds, watch); });
    bytes_sent_ += sent_to_each_peer(slice_of(view, bounds, map_.local_rank), group_.size());
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    const View shown(const_cast<void*>(send.data), send.count, send.dtype);  // peers only read it
    const CallSignature call = group_.sign(4, {&shown, 1}, bounds);
    in_place_or_staged(
        call, {&shown, 1}, staged_.slices_faster(send), watch,
        [&](auto peers) { group_.collectives().all_to_all(peers, send, bounds, receive); },
        [&] { staged_.all_to_all(call.call, send, bounds, receive, watch); });
    bytes_sent_ += sent_to_owners(send, bounds, map_.local_rank);
  }

  void broadcast(View view, int root, Watch& watch) {
    const View bytes = view.reinterpret(DType::u8);
    const std::uint64_t call = group_.sign(5 + static_cast<std::uint64_t>(root), {&bytes, 1}).call;
    at_barriers(watch, [&] { staged_.broadcast(call, view, root, watch); });
    if (root == map_.local_rank) bytes_sent_ += sent_to_each_peer(view, group_.size());
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    at_barriers(watch, [&] { staged_.combine_bits(words, watch); });
  }

  // `HostLevel`

  [[nodiscard]] std::size_t hosts() const noexcept override { return map_.hosts; }
  [[nodiscard]] RankPlace place_of(int rank) const noexcept override {
    return map_.places[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] std::span<const int> cross_host_ranks() const noexcept override {
    return map_.cross_host_ranks;
  }
  [[nodiscard]] std::uint64_t location(std::span<const View> views) const override {
    return group_.sign(0, views).location;
  }

  void sum(std::span<const View> views, double scale, bool shared, Rounding rounding) override {
    for (std::size_t i = 0; i < views.size(); ++i) {
      group_.collectives().sum(group_.peers_of(views), i, 0, views[i].count, views[i].dtype, scale,
                               shared, rounding);
      if (shared)
        bytes_sent_ += bytes_on_wire(sent_to_each_peer(views[i], group_.size()), rounding);
    }
  }

  void share(std::span<const View> views) override {
    const auto peers = group_.peers_of(views);
    for (std::size_t i = 0; i < views.size(); ++i) {
      for (int r = 0; r < group_.size(); ++r) {
        run_transfer({View(peers(r, i), views[i].count, views[i].dtype), views[i]});
      }
      bytes_sent_ += sent_to_each_peer(views[i], group_.size());
    }
  }

  void barrier(std::size_t bytes_read, Watch& watch) override {
    const ExtraCheck other_hosts(watch, [this] {
      if (map_.hosts > 1) inner_.poll();
    });
    at_barriers(watch, [&] { group_.barrier().wait(watch); });
    bytes_sent_ += bytes_read;
  }

  void run_among(const SubgroupCall& call, Watch& watch) override {
    attend(watch, [&] { inner_.run_among(call, watch); });
  }

  /// Runs a part of the collective that `barrier` will end.
  template <class Call>
  void attend(Watch& watch, Call call) {
    Attendance& attendance = group_.attendance();
    const ExtraCheck extra(watch, [&attendance] { attendance.check(); });
    try {
      call();
    } catch (const PeerError& error) {
      // The first to close the barrier knew best. The inner backend may only know who told it.
      departure_ = attendance.cause();
      if (departure_) throw departure_->error();
      if (!error.ranks().empty()) departure_ = Departure::from(error);
      throw;
    }
  }

 private:
  /// Runs a collective that waits only at the host's barrier, and notes whether it fails.
  template <class Waits>
  void at_barriers(Watch& watch, Waits waits) {
    failed_at_barrier_ = true;
    collective(watch, waits);
    failed_at_barrier_ = false;
  }

  /// Runs `in_place` between two barriers if all ranks have `views` in the same location of shared
  /// memory. Small data is staged even so.
  template <class InPlace, class Staged>
  void in_place_or_staged(CallSignature call, std::span<const View> views, bool small, Watch& watch,
                          InPlace in_place, Staged staged) {
    at_barriers(watch, [&] {
      if (small && total_bytes(views) > 0) return staged();
      if (!group_.agree(call, watch)) return staged();
      in_place(group_.peers_of(views));
      group_.barrier().wait(watch);
    });
  }

  HostMap map_;
  HostGroup group_;
  StagedCollectives staged_{group_};
  Inner inner_;
  std::size_t bytes_sent_ = 0;
  bool failed_at_barrier_ = false;
  std::optional<Departure> departure_;
};

}  // namespace gradsync::detail
