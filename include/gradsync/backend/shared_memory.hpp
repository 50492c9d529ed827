#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/shm/host_map.hpp"
#include "gradsync/backend/detail/shm/memory_sharing.hpp"
#include "gradsync/backend/detail/traffic.hpp"
#include "gradsync/core/backend.hpp"
#include "gradsync/detail/util/compared_values.hpp"

namespace gradsync::backend {

/// Settings of `SharedMemory`.
struct SharedMemoryOptions {
  /// Ranks with the same text count as one host. Empty means the host's name and boot id.
  std::string host{};
};

/// Ranks on one host sum straight from each other's gradients, and `Inner` carries the rest: what
/// crosses hosts, broadcasts, and memory that did not come from `allocate`. It needs Linux.
///
/// On one host, sums have the same bits as on `Threads`. On several, `Inner` must be a
/// `SubgroupBackend` or it carries everything, and waits within a host call its `poll()`, if it has
/// one, to hear of failures on other hosts.
/// If some rank cannot have shared memory, all use `Inner`, and rank 0 logs one warning.
///
/// A wait throws `PeerError` if a rank of this host that it needs has ended, or has destroyed its
/// backend. What a forked child writes to memory from `allocate` stays in the child.
template <CollectiveBackend Inner>
class SharedMemory {
 public:
  /// Not collective. Throws `UsageError` if `inner` is not a host backend.
  // A template, or moving a SharedMemory<Any> would consider wrapping it in an Any, without end.
  template <class From = Inner>
    requires(!std::same_as<From, SharedMemory> && std::convertible_to<From, Inner>)
  explicit SharedMemory(From inner, SharedMemoryOptions options = {})
      : inner_(std::move(inner)),
        options_(std::move(options)),
        rank_(inner_.rank()),
        size_(inner_.size()) {
    if (device().memory() != Memory::host) {
      throw UsageError("SharedMemory needs a host backend inside it. Use a GPU backend by itself.");
    }
  }

  /// These two also work after the backend was moved into a reducer.
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] Device& device() { return inner_.device(); }

  /// Whether the slicing collectives work, for an `Inner` that is chosen at run time.
  [[nodiscard]] bool moves_slices() { return detail::moves_slices(inner_); }

  /// What `Inner` has sent, what neighbours have read here, and what this rank wrote to them.
  [[nodiscard]] std::size_t total_bytes_sent()
    requires detail::CountsBytes<Inner>
  {
    return inner_.total_bytes_sent() + bytes_shared_;
  }

  void open(Watch& watch) {
    if constexpr (requires { inner_.open(watch); }) inner_.open(watch);
    if (size_ == 1 || !find_hosts(watch)) return;
    auto processes = detail::PeerProcesses::gather(
        rank_, size_, [&](auto words) { inner_.combine_bits(words, watch); });
    const std::size_t bytes = detail::HostGroup::control_bytes(map_.neighbours.size());
    detail::Sharing control = detail::share_memory(
        inner_, map_.neighbours, map_.local_rank == 0 ? bytes : 0, detail::AfterFork::zeros, watch);
    if (!control.refusal.empty()) return warn_once(control.refusal, watch);
    group_ = std::make_unique<detail::HostGroup>(std::move(control.mappings[0]), map_.neighbours,
                                                 map_.local_rank, std::move(processes));
  }

  Buffer allocate(std::size_t bytes, Watch& watch) {
    if (group_) {
      detail::Sharing shared;
      collective(watch, [&] {
        shared = detail::share_memory(inner_, map_.neighbours, std::max<std::size_t>(bytes, 1),
                                      detail::AfterFork::values, watch);
      });
      if (shared.refusal.empty()) return group_->adopt(std::move(shared.mappings), bytes);
      warn_once(shared.refusal, watch);
    }
    if constexpr (requires { inner_.allocate(bytes, watch); }) {
      return inner_.allocate(bytes, watch);
    } else {
      return device().allocate(bytes);
    }
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    if constexpr (SubgroupBackend<Inner>) {
      if (group_ && map_.hosts > 1)
        return collective(watch, [&] { all_reduce_across_hosts(views, scale, watch); });
    }
    const auto work = [&](auto peers) {
      group_->collectives().all_reduce(peers, views, scale);
      bytes_shared_ += detail::sent_by_all_reduce(detail::total_bytes(views), size_);
    };
    in_place_or(1, views, watch, work, [&] { inner_.all_reduce(views, scale, watch); });
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch)
    requires SlicingBackend<Inner>
  {
    const auto work = [&](auto peers) {
      group_->collectives().reduce_scatter(peers, view, bounds, scale);
      bytes_shared_ += detail::sent_to_owners(view, bounds, rank_);
    };
    in_place_or(2, {&view, 1}, watch, work,
                [&] { inner_.reduce_scatter(view, bounds, scale, watch); });
  }

  void all_gather(View view, Bounds bounds, Watch& watch)
    requires SlicingBackend<Inner>
  {
    const auto work = [&](auto peers) {
      group_->collectives().all_gather(peers, view, bounds);
      bytes_shared_ += detail::sent_to_each_peer(slice_of(view, bounds, rank_), size_);
    };
    in_place_or(3, {&view, 1}, watch, work, [&] { inner_.all_gather(view, bounds, watch); });
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch)
    requires SlicingBackend<Inner>
  {
    const View shown(const_cast<void*>(send.data), send.count, send.dtype);  // peers only read it
    const auto work = [&](auto peers) {
      group_->collectives().all_to_all(peers, send, bounds, receive);
      bytes_shared_ += detail::sent_to_owners(send, bounds, rank_);
    };
    in_place_or(4, {&shown, 1}, watch, work,
                [&] { inner_.all_to_all(send, bounds, receive, watch); });
  }

  void broadcast(View view, int root, Watch& watch) {
    collective(watch, [&] { inner_.broadcast(view, root, watch); });
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    collective(watch, [&] {
      if (group_ && map_.hosts == 1) {
        at_barrier([&] { group_->combine_bits(words, watch); });
      } else {
        inner_.combine_bits(words, watch);
      }
    });
  }

  void abort(std::string_view reason) noexcept {
    if (group_ && group_->attendance().announce() && departure_) departure_->announced = true;
    if (departure_) return abort(*departure_);
    inner_.abort(reason);
    if (group_) group_->attendance().leave(rank_, reason);
  }

  void abort(const detail::Departure& departure) noexcept {
    if (!group_ || map_.hosts > 1) detail::pass_on(inner_, departure);
    if (group_) group_->attendance().leave(departure.rank, departure.reason);
  }

  std::vector<int> roll_call() {
    std::vector<int> not_at_barrier;
    if (group_) not_at_barrier = group_->barrier().roll_call();
    std::vector<int> silent;
    if constexpr (requires { inner_.roll_call(); }) silent = inner_.roll_call();
    if (!failed_at_barrier_ || map_.hosts > 1) return silent;
    // On one host, local ranks are ranks. One that is not at the barrier may be waiting in `Inner`.
    if (!silent.empty()) {
      std::erase_if(not_at_barrier,
                    [&](int r) { return std::count(silent.begin(), silent.end(), r) == 0; });
    }
    return not_at_barrier;
  }

 private:
  /// Returns whether there is anything to share.
  bool find_hosts(Watch& watch) {
    const bool named = !options_.host.empty();
    const std::string kernel = named ? options_.host : detail::boot_id();
    const std::string host = named ? options_.host : kernel + detail::host_name();
    const auto hosts = detail::gather_rows(inner_, {detail::Hash().add(host).value()}, watch);
    const auto kernels = detail::gather_rows(inner_, {detail::Hash().add(kernel).value()}, watch);
    map_ = detail::HostMap(hosts, rank_);
    if (map_.hosts < hosts.size()) return map_.hosts == 1 || detail::sums_subgroups(inner_);
    if (detail::HostMap(kernels, rank_).hosts < hosts.size()) {
      warn_once("ranks on one machine are in different containers", watch);
    }
    return false;
  }

  void warn_once(const std::string& refusal, const Watch& watch) {
    if (std::exchange(warned_, true) || rank_ != 0) return;
    watch.warn(refusal +
               ", so all ranks use the inner backend, which is slower. To share memory, "
               "the ranks of a host need one user, one process-id namespace, and memory and "
               "descriptors to spare.");
  }

  /// Runs one collective of all ranks. Its waits, those of the inner backend too, end if a rank of
  /// this host is gone.
  template <class Call>
  void collective(Watch& watch, Call call) {
    if (!group_) return call();
    detail::Attendance& attendance = group_->attendance();
    const detail::ExtraCheck extra(watch, [&attendance] { attendance.check(); });
    try {
      call();
    } catch (const MismatchError&) {
      attendance.count_collective();  // every rank is about to find the same
      throw;
    } catch (const PeerError& error) {
      // The first to close the barrier knew best. The inner backend may only know who told it.
      departure_ = attendance.cause();
      if (departure_) throw departure_->error();
      if (!error.ranks().empty()) departure_ = detail::Departure::from(error);
      throw;
    }
    attendance.count_collective();
  }

  /// Runs waits at the host's barrier, and notes whether they fail.
  template <class Waits>
  void at_barrier(Waits waits) {
    failed_at_barrier_ = true;
    waits();
    failed_at_barrier_ = false;
  }

  /// Runs `work` between two barriers, if all ranks are on this host and have `views` in the same
  /// location of shared memory. Otherwise it runs `fallback`.
  template <class Work, class Fallback>
  void in_place_or(std::uint64_t operation, std::span<const View> views, Watch& watch, Work work,
                   Fallback fallback) {
    collective(watch, [&] {
      if (!group_ || map_.hosts > 1) return fallback();
      bool shared = false;
      at_barrier([&] {
        shared = group_->agree(group_->sign(operation, views), watch);
        if (!shared) return;
        work(group_->peers_of(views));
        group_->barrier().wait(watch);
      });
      if (!shared) fallback();
    });
  }

  /// Each sender sums its part within the host, then across hosts, and hands it to its neighbours.
  /// So a host sends each byte once, however many ranks it has.
  void all_reduce_across_hosts(std::span<const View> views, double scale, Watch& watch) {
    const auto [call, location] = group_->sign(1, views);
    std::array<std::uint64_t, detail::ComparedValues::words_for(2)> bits{};
    const detail::ComparedValues compared(bits);
    compared.put(0, call);
    compared.put(1, location);
    inner_.combine_bits(bits, watch);
    if (compared.differ(0)) detail::throw_different_collectives();
    if (location == 0 || compared.differ(1)) return inner_.all_reduce(views, scale, watch);

    // Every rank has come to that exchange, so the neighbours' views are ready to be read.
    segments_.clear();
    if (!map_.cross_host_ranks.empty()) {
      const auto peers = group_->peers_of(views);
      detail::for_each_segment(
          views, map_.local_rank, map_.senders, [&](auto i, auto offset, auto count) {
            group_->collectives().sum(peers, i, offset, count, views[i].dtype, scale, false);
            segments_.push_back(views[i].slice(offset, count));
          });
      inner_.all_reduce_among(map_.cross_host_ranks, segments_, 1.0, watch);
      const auto copies = group_->peers_of(segments_);
      for (std::size_t i = 0; i < segments_.size(); ++i) {
        const View sum = segments_[i];
        for (int local_rank = 0; local_rank < static_cast<int>(map_.neighbours.size());
             ++local_rank) {
          detail::run_transfer({View(copies(local_rank, i), sum.count, sum.dtype), sum});
        }
      }
    }
    const std::size_t own = detail::total_bytes(segments_);
    bytes_shared_ += detail::total_bytes(views) - own + (own * (map_.neighbours.size() - 1));
    const detail::ExtraCheck other_hosts(watch, [&] {
      if constexpr (requires { inner_.poll(); }) inner_.poll();
    });
    at_barrier([&] { group_->barrier().wait(watch); });
  }

  Inner inner_;
  SharedMemoryOptions options_;
  int rank_;
  int size_;
  detail::HostMap map_;
  std::unique_ptr<detail::HostGroup> group_;  // null if the inner backend carries everything
  std::vector<View> segments_;
  std::size_t bytes_shared_ = 0;
  bool warned_ = false;
  bool failed_at_barrier_ = false;
  std::optional<detail::Departure> departure_;  // what a collective has failed of
};

template <class Inner>
SharedMemory(Inner, SharedMemoryOptions = {}) -> SharedMemory<Inner>;

}  // namespace gradsync::backend
