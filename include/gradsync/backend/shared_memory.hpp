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

#include "gradsync/backend/detail/shm/memory_sharing.hpp"
#include "gradsync/backend/detail/shm/shared_host.hpp"
#include "gradsync/backend/detail/traffic.hpp"
#include "gradsync/core/backend.hpp"
#include "gradsync/detail/util/compared_values.hpp"

namespace gradsync::backend {

/// Settings of `SharedMemory`.
struct SharedMemoryOptions {
  /// Ranks with the same text count as one host. Empty means the host's name and boot id.
  std::string host{};
};

/// Ranks on one host sum straight from each other's gradients, and `Inner` carries what crosses
/// hosts. Memory that did not come from `allocate` passes through a staging area if the job has one
/// host, and through `Inner` otherwise. It needs Linux.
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
    return inner_.total_bytes_sent() + (host_ ? host_->bytes_sent() : 0);
  }

  void open(Watch& watch) {
    if constexpr (requires { inner_.open(watch); }) inner_.open(watch);
    detail::HostMap map;
    if (size_ == 1 || !find_hosts(map, watch)) return;
    auto processes = detail::PeerProcesses::gather(
        rank_, size_, [&](auto words) { inner_.combine_bits(words, watch); });
    const std::size_t bytes = detail::HostGroup::control_bytes(map.neighbours.size());
    detail::Sharing control = detail::share_memory(
        inner_, map.neighbours, map.local_rank == 0 ? bytes : 0, detail::AfterFork::zeros, watch);
    if (!control.refusal.empty()) {
      return warn_once(control.refusal + ", so all ranks use the inner backend", watch);
    }
    host_ = std::make_unique<detail::SharedHost>(std::move(control.mappings[0]), std::move(map),
                                                 std::move(processes));
  }

  Buffer allocate(std::size_t bytes, Watch& watch) {
    if (host_) {
      detail::Sharing shared;
      collective(watch, [&] {
        shared =
            detail::share_memory(inner_, host_->map().neighbours, std::max<std::size_t>(bytes, 1),
                                 detail::AfterFork::values, watch);
      });
      if (shared.refusal.empty()) return host_->group().adopt(std::move(shared.mappings), bytes);
      warn_once(shared.refusal + (one_host() ? ", so all ranks copy through a staging area"
                                             : ", so all ranks use the inner backend"),
                watch);
    }
    if constexpr (requires { inner_.allocate(bytes, watch); }) {
      return inner_.allocate(bytes, watch);
    } else {
      return device().allocate(bytes);
    }
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    if (one_host()) return host_->all_reduce(views, scale, watch);
    if constexpr (SubgroupBackend<Inner>) {
      if (host_) return all_reduce_across_hosts(views, scale, watch);
    }
    inner_.all_reduce(views, scale, watch);
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch)
    requires SlicingBackend<Inner>
  {
    if (one_host()) return host_->reduce_scatter(view, bounds, scale, watch);
    collective(watch, [&] { inner_.reduce_scatter(view, bounds, scale, watch); });
  }

  void all_gather(View view, Bounds bounds, Watch& watch)
    requires SlicingBackend<Inner>
  {
    if (one_host()) return host_->all_gather(view, bounds, watch);
    collective(watch, [&] { inner_.all_gather(view, bounds, watch); });
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch)
    requires SlicingBackend<Inner>
  {
    if (one_host()) return host_->all_to_all(send, bounds, receive, watch);
    collective(watch, [&] { inner_.all_to_all(send, bounds, receive, watch); });
  }

  void broadcast(View view, int root, Watch& watch) {
    if (one_host() && root >= 0 && root < size_) return host_->broadcast(view, root, watch);
    collective(watch, [&] { inner_.broadcast(view, root, watch); });
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    if (one_host()) return host_->combine_bits(words, watch);
    collective(watch, [&] { inner_.combine_bits(words, watch); });
  }

  void abort(std::string_view reason) noexcept {
    if (!host_) return inner_.abort(reason);
    std::optional<detail::Departure>& departure = host_->departure();
    if (host_->group().attendance().announce() && departure) departure->announced = true;
    if (departure) return abort(*departure);
    inner_.abort(reason);
    host_->group().attendance().leave(rank_, reason);
  }

  void abort(const detail::Departure& departure) noexcept {
    if (!one_host()) detail::pass_on(inner_, departure);
    if (host_) host_->group().attendance().leave(departure.rank, departure.reason);
  }

  std::vector<int> roll_call() {
    std::vector<int> not_at_barrier;
    if (host_) not_at_barrier = host_->group().barrier().roll_call();
    std::vector<int> silent;
    if constexpr (requires { inner_.roll_call(); }) silent = inner_.roll_call();
    if (!one_host() || !host_->failed_at_barrier()) return silent;
    // On one host, local ranks are ranks. One that is not at the barrier may be waiting in `Inner`.
    if (!silent.empty()) {
      std::erase_if(not_at_barrier,
                    [&](int r) { return std::count(silent.begin(), silent.end(), r) == 0; });
    }
    return not_at_barrier;
  }

  /// For the reducer. It is valid until this backend is moved.
  detail::HostLevel* host_level() {
    return one_host() || detail::slices_subgroups(inner_) ? connected_host() : nullptr;
  }

 private:
  [[nodiscard]] bool one_host() const noexcept { return host_ && host_->hosts() == 1; }

  detail::SharedHost* connected_host() {
    if (!host_) return nullptr;
    host_->set_inner({[this](const detail::SubgroupCall& call, Watch& watch) {
                        if constexpr (requires { inner_.run_among(call, watch); })
                          inner_.run_among(call, watch);
                      },
                      [this] {
                        if constexpr (requires { inner_.poll(); }) inner_.poll();
                      }});
    return host_.get();
  }

  /// Returns whether there is anything to share.
  bool find_hosts(detail::HostMap& map, Watch& watch) {
    const bool named = !options_.host.empty();
    const std::string kernel = named ? options_.host : detail::boot_id();
    const std::string host = named ? options_.host : kernel + detail::host_name();
    const auto hosts = detail::gather_rows(inner_, {detail::Hash().add(host).value()}, watch);
    const auto kernels = detail::gather_rows(inner_, {detail::Hash().add(kernel).value()}, watch);
    map = detail::HostMap(hosts, rank_);
    if (map.hosts < hosts.size()) return map.hosts == 1 || detail::sums_subgroups(inner_);
    if (detail::HostMap(kernels, rank_).hosts < hosts.size()) {
      warn_once(
          "ranks on one machine are in different containers, so all ranks use the inner backend",
          watch);
    }
    return false;
  }

  void warn_once(const std::string& refusal, const Watch& watch) {
    if (std::exchange(warned_, true) || rank_ != 0) return;
    watch.warn(refusal +
               ", which is slower. To share memory, the ranks of a host need one user, one "
               "process-id namespace, and memory and descriptors to spare.");
  }

  template <class Call>
  void collective(Watch& watch, Call call) {
    host_ ? host_->collective(watch, call) : call();
  }

  /// Each sender sums its part within the host, then across hosts, and hands it to its neighbours.
  /// So a host sends each byte once, however many ranks it has.
  void all_reduce_across_hosts(std::span<const View> views, double scale, Watch& watch) {
    detail::SharedHost& host = *connected_host();
    const detail::CallSignature signature = host.group().sign(1, views);
    std::array<std::uint64_t, detail::ComparedValues::words_for(2)> bits{};
    const detail::ComparedValues compared(bits);
    compared.put(0, signature.call);
    compared.put(1, signature.location);
    combine_bits(bits, watch);
    if (compared.differ(0)) detail::throw_different_collectives();
    if (signature.location == 0 || compared.differ(1)) {
      return collective(watch, [&] { inner_.all_reduce(views, scale, watch); });
    }

    // Every rank has come to that exchange, so the neighbours' views are ready to be read.
    segments_.clear();
    const detail::HostMap& map = host.map();
    if (!map.cross_host_ranks.empty()) {
      detail::for_each_segment(views, map.local_rank, map.senders,
                               [&](auto i, auto offset, auto count) {
                                 segments_.push_back(views[i].slice(offset, count));
                               });
      host.sum(segments_, scale, false, detail::Rounding::none);
      host.attend(watch,
                  [&] { inner_.all_reduce_among(map.cross_host_ranks, segments_, 1.0, watch); });
      host.share(segments_);
    }
    host.barrier(detail::total_bytes(views) - detail::total_bytes(segments_), watch);
  }

  Inner inner_;
  SharedMemoryOptions options_;
  int rank_;
  int size_;
  std::unique_ptr<detail::SharedHost> host_;  // null if the inner backend carries everything
  std::vector<View> segments_;
  bool warned_ = false;
};

template <class Inner>
SharedMemory(Inner, SharedMemoryOptions = {}) -> SharedMemory<Inner>;

}  // namespace gradsync::backend
