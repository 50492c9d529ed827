#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/processes/job.hpp"
#include "gradsync/backend/detail/shm/host_group.hpp"

namespace gradsync::detail {

/// The backend inside `backend::Processes`. It serves memory that the peers cannot read: each rank
/// copies a chunk at a time to its staging area in the job's shared memory.
class StagedChannel {
 public:
  StagedChannel(ProcessJob& job, int rank) : job_(&job), rank_(rank), size_(job.size()) {}

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] static Device& device() { return host_device(); }

  void open(Watch& /*watch*/) {
    if (!job_) throw UsageError("this Processes backend is in use. Give each reducer a duplicate.");
    const auto ranks = static_cast<std::size_t>(size_);
    const std::size_t staging_bytes = ranks * chunk_bytes;
    const Buffer region = job_->next_region(staging_bytes + HostGroup::control_bytes(ranks));
    staging_ = static_cast<std::byte*>(region.get());
    std::vector<int> everyone(ranks);
    std::iota(everyone.begin(), everyone.end(), 0);
    group_ = std::make_unique<HostGroup>(Buffer(region, staging_ + staging_bytes), everyone, rank_,
                                         PeerProcesses());
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    const auto ended = ended_ranks(watch);
    const CallSignature call = group_->sign(1, views);
    std::size_t bytes = 0;
    const auto reduce = [&] {
      const DType dtype = runs_.front().dtype;
      const View staged(area(rank_), std::exchange(bytes, 0) / size_of(dtype), dtype);
      round(call, watch, [&] {
        group_->collectives().all_reduce([&](int r, std::size_t) { return area(r); }, {&staged, 1},
                                         scale);
      });
      const std::byte* from = area(rank_);
      for (const View& run : runs_) from += copy(run.data, from, run.bytes());
      runs_.clear();
    };
    // Small views share a round, and large ones take several.
    for (View rest : views) {
      while (rest.count > 0) {
        const std::size_t count = std::min(rest.count, (chunk_bytes - bytes) / size_of(rest.dtype));
        const View run = runs_.emplace_back(rest.slice(0, count));
        bytes += copy(area(rank_) + bytes, run.data, run.bytes());
        rest = rest.slice(count, rest.count - count);
        if (bytes == chunk_bytes) reduce();
      }
    }
    if (bytes > 0) reduce();
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    const View own = slice_of(view, bounds, rank_);
    send_to_owners(2, view, bounds, watch, [&](std::size_t offset, std::size_t count, auto from) {
      group_->collectives().sum([&](int r, std::size_t) { return from(r); }, 0, 0, count,
                                view.dtype, scale, false);
      const View sum = own.slice(offset, count);
      copy(sum.data, from(rank_), sum.bytes());
    });
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    const std::size_t length = slice_of(send, bounds, rank_).count;
    send_to_owners(3, send, bounds, watch, [&](std::size_t offset, std::size_t count, auto from) {
      for (int r = 0; r < size_; ++r) {
        const View to = receive.slice((static_cast<std::size_t>(r) * length) + offset, count);
        copy(to.data, from(r), to.bytes());
      }
    });
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    const auto ended = ended_ranks(watch);
    const CallSignature call = sign(4, view, bounds);
    const std::size_t stride = chunk_bytes / size_of(view.dtype);
    for (std::size_t offset = 0; offset < longest(bounds); offset += stride) {
      const View own = part(view, bounds, rank_, offset, stride);
      copy(area(rank_), own.data, own.bytes());
      round(call, watch, [&] {
        for (int r = 0; r < size_; ++r) {
          const View theirs = part(view, bounds, r, offset, stride);
          if (r != rank_) copy(theirs.data, area(r), theirs.bytes());
        }
      });
    }
  }

  void broadcast(View view, int root, Watch& watch) {
    const auto ended = ended_ranks(watch);
    const CallSignature call = sign(5 + static_cast<std::uint64_t>(root), view, {});
    for (std::size_t offset = 0; offset < view.bytes(); offset += chunk_bytes) {
      std::byte* const own = static_cast<std::byte*>(view.data) + offset;
      const std::size_t bytes = std::min(chunk_bytes, view.bytes() - offset);
      if (rank_ == root) copy(area(root), own, bytes);
      round(call, watch, [&] { copy(own, area(root), rank_ == root ? 0 : bytes); });
    }
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    const auto ended = ended_ranks(watch);
    group_->combine_bits(words, watch);
  }

  void abort(std::string_view reason) noexcept {
    if (group_) group_->barrier().abort(rank_, reason);
  }
  void abort(const Departure& departure) noexcept {
    if (group_) group_->barrier().abort(departure.rank, departure.reason);
  }

  std::vector<int> roll_call() {
    return group_ ? group_->barrier().roll_call() : std::vector<int>();
  }

 private:
  struct Unowned {
    void operator()(ProcessJob* /*job*/) const noexcept {}
  };

  /// A staging area stays in the cache between its writer and its readers.
  static constexpr std::size_t chunk_bytes = std::size_t{512} << 10U;

  [[nodiscard]] std::byte* area(int rank) const noexcept {
    return staging_ + (static_cast<std::size_t>(rank) * chunk_bytes);
  }

  static std::size_t copy(void* to, const void* from, std::size_t bytes) noexcept {
    if (bytes > 0) std::memcpy(to, from, bytes);
    return bytes;
  }

  static std::size_t longest(Bounds bounds) noexcept {
    std::size_t most = 0;
    for (std::size_t i = 1; i < bounds.size(); ++i)
      most = std::max(most, bounds[i] - bounds[i - 1]);
    return most;
  }

  /// Up to `count` elements of a rank's slice, from `offset` on.
  template <class Void>
  static BasicView<Void> part(BasicView<Void> view, Bounds bounds, int rank, std::size_t offset,
                              std::size_t count) noexcept {
    const BasicView<Void> slice = slice_of(view, bounds, rank);
    const std::size_t begin = std::min(offset, slice.count);
    return slice.slice(begin, std::min(count, slice.count - begin));
  }

  static CallSignature sign(std::uint64_t operation, ConstView view, Bounds bounds) noexcept {
    Hash hash;
    hash.add(operation).add(view.bytes());
    for (const std::size_t bound : bounds) hash.add(bound);
    return {hash.value(), 0};
  }

  /// While the result lives, a wait ends if the parent has seen a rank's process end. That rank has
  /// passed all the barriers that it will, and closing the barrier fails only later ones.
  [[nodiscard]] ExtraCheck ended_ranks(Watch& watch) {
    return {watch, [this] {
              if (const auto rank = job_->first_ended())
                group_->barrier().abort(*rank, Departure::process_ended);
            }};
  }

  /// Runs `read` while all staging areas hold what their ranks have put there.
  template <class Read>
  void round(CallSignature call, Watch& watch, Read read) {
    group_->agree(call, watch);
    read();
    group_->barrier().wait(watch);
  }

  /// In each round, `from(r)` has `count` elements of rank `r`'s for `use(offset, count, from)`.
  template <class Use>
  void send_to_owners(std::uint64_t operation, ConstView send, Bounds bounds, Watch& watch,
                      Use use) {
    const auto ended = ended_ranks(watch);
    const CallSignature call = sign(operation, send, bounds);
    const std::size_t row_bytes = chunk_bytes / static_cast<std::size_t>(size_) / 64 * 64;
    const auto row = [&](int from, int to) {
      return area(from) + (static_cast<std::size_t>(to) * row_bytes);
    };
    const std::size_t stride = row_bytes / size_of(send.dtype);
    for (std::size_t offset = 0; offset < longest(bounds); offset += stride) {
      for (int r = 0; r < size_; ++r) {
        const ConstView theirs = part(send, bounds, r, offset, stride);
        copy(row(rank_, r), theirs.data, theirs.bytes());
      }
      round(call, watch, [&] {
        const std::size_t count = part(send, bounds, rank_, offset, stride).count;
        if (count > 0) use(offset, count, [&](int r) { return row(r, rank_); });
      });
    }
  }

  /// A move leaves it null. The job lasts as long as the process.
  std::unique_ptr<ProcessJob, Unowned> job_;
  int rank_;
  int size_;
  std::unique_ptr<HostGroup> group_;
  std::byte* staging_ = nullptr;
  std::vector<View> runs_;  ///< What the staging area holds in an all-reduce.
};

}  // namespace gradsync::detail
