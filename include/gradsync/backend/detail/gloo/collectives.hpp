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

#include "gradsync/backend/detail/gloo/groups.hpp"
#include "gradsync/core/backend.hpp"
#include "gradsync/core/host_level.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::detail {

/// The collectives of `backend::Gloo` and `backend::C10d`. Slices are summed in rank order. Gloo
/// only touches this object's own staging memory, because work that has failed cannot be cancelled.
class GlooCollectives {
 public:
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] static Device& device() { return host_device(); }

  /// The data that was given to Gloo for other ranks. Gloo broadcasts down a binomial tree.
  [[nodiscard]] std::size_t total_bytes_sent() const noexcept { return bytes_sent_; }

  void open(Watch& watch) {
    if (!groups_)
      throw UsageError(cat("this ", name_, " backend is in use. Give each reducer a duplicate."));
    groups_->open(watch);
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    groups_->collective([&] { sum_among(groups_->everyone(), views, scale, watch); });
  }

  void all_reduce_among(std::span<const int> ranks, std::span<const View> views, double scale,
                        Watch& watch) {
    groups_->continue_collective([&] { sum_among(ranks, views, scale, watch); });
  }

  /// For `SharedMemory`.
  void run_among(const SubgroupCall& call, Watch& watch) {
    groups_->continue_collective([&] { dispatch(call, *this, watch); });
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    groups_->collective([&] { reduce_scatter(groups_->everyone(), view, bounds, scale, watch); });
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    groups_->collective([&] { all_to_all(groups_->everyone(), send, bounds, receive, watch); });
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    groups_->collective([&] { all_gather(groups_->everyone(), view, bounds, watch); });
  }

  void broadcast(View view, int root, Watch& watch) {
    groups_->collective([&] {
      const View all = view.reinterpret(DType::u8);
      // Not kept: under shared memory, the first broadcast is all that Gloo ever carries in bulk.
      const auto staging = GlooMemory::zeros(std::min(chunk_bytes, all.count));
      for (std::size_t offset = 0; offset < all.count; offset += chunk_bytes) {
        const View part = all.slice(offset, std::min(chunk_bytes, all.count - offset));
        if (rank_ == root) std::memcpy(staging.data.get(), part.data, part.count);
        groups_->run(watch, [&](Worker& worker) {
          return everyone(watch).broadcast(staging.part(0, part.count), root, worker);
        });
        if (rank_ != root) std::memcpy(part.data, staging.data.get(), part.count);
      }
      const int position = (rank_ - root + size_) % size_;
      for (int step = 1; position + step < size_; step *= 2)
        bytes_sent_ += step > position ? all.count : 0;
    });
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    groups_->collective([&] {
      if (words.empty()) return;
      if (words.size_bytes() <= most_disseminated_bytes) return groups_->disseminate(words, watch);
      reserve(words.size_bytes());
      std::memcpy(out_.data.get(), words.data(), words.size_bytes());
      groups_->run(watch, [&](Worker& worker) {
        return everyone(watch).or_words(out_.part(0, words.size_bytes()), worker);
      });
      std::memcpy(words.data(), out_.data.get(), words.size_bytes());
    });
  }

  void abort(std::string_view reason) noexcept {
    if (groups_) groups_->abort(reason);
  }
  void abort(const Departure& departure) noexcept {
    if (groups_) groups_->leave(departure.rank, departure.reason);
  }

  /// Throws if a peer has failed, for a rank that is waiting somewhere else.
  void poll() {
    groups_->continue_collective([&] { groups_->check_notices(); });
  }

  std::vector<int> roll_call() { return groups_->roll_call(); }

 protected:
  GlooCollectives(GlooLibrary library, int rank, int size)
      : name_(library.name), rank_(rank), size_(size) {
    if (rank < 0 || rank >= size)
      throw UsageError(cat("a group of ", size, " ranks has no rank ", rank, "."));
    groups_ = std::make_unique<GlooGroups>(std::move(library), rank, size);
  }

  /// For a duplicate.
  [[nodiscard]] const GlooLibrary& library() const {
    if (!groups_)
      throw UsageError(cat("duplicate a ", name_, " backend before moving it into a reducer."));
    return groups_->library();
  }

 private:
  template <class Collectives>
  friend void dispatch(const SubgroupCall&, Collectives&, Watch&);

  static constexpr std::size_t chunk_bytes = std::size_t{4} << 20U;
  // Each round carries all the words, whereas Gloo's ring sends them twice in all. That matters
  // more than the rounds for the row sets of a large sparse table.
  static constexpr std::size_t most_disseminated_bytes = std::size_t{256} << 10U;

  GlooGroup& everyone(Watch& watch) { return groups_->group(groups_->everyone(), watch); }

  static std::int64_t put(ConstView from, std::byte*& to) {
    to = std::copy_n(static_cast<const std::byte*>(from.data), from.bytes(), to);
    return static_cast<std::int64_t>(from.bytes());
  }
  static void take(View to, const std::byte*& from) {
    std::copy_n(from, to.bytes(), static_cast<std::byte*>(to.data));
    from += to.bytes();
  }

  void reserve(std::size_t bytes) {
    if (in_.bytes >= bytes) return;
    out_ = GlooMemory::zeros(bytes);
    in_ = GlooMemory::zeros(bytes);
  }

  /// Sends the next `sent_[r]` bytes of `out_` to rank `r`, and gets `received_[r]` into `in_`.
  void exchange(GlooGroup& group, Watch& watch) {
    const auto total = [](const std::vector<std::int64_t>& sizes) {
      return static_cast<std::size_t>(std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}));
    };
    groups_->run(watch, [&](Worker& worker) {
      return group.all_to_all(out_.part(0, total(sent_)), sent_, in_.part(0, total(received_)),
                              received_, worker);
    });
    bytes_sent_ +=
        total(sent_) - static_cast<std::size_t>(sent_[static_cast<std::size_t>(group.rank())]);
  }

  void sum_among(std::span<const int> ranks, std::span<const View> views, double scale,
                 Watch& watch) {
    GlooGroup& group = groups_->group(ranks, watch);
    std::size_t bytes = 0;
    runs_.clear();
    // Small views share a round trip, and large ones take several.
    for (View rest : views) {
      while (rest.count > 0) {
        const std::size_t count = std::min(rest.count, (chunk_bytes - bytes) / size_of(rest.dtype));
        bytes += runs_.emplace_back(rest.slice(0, count)).bytes();
        rest = rest.slice(count, rest.count - count);
        if (bytes == chunk_bytes) reduce_runs(group, std::exchange(bytes, 0), scale, watch);
      }
    }
    if (bytes > 0) reduce_runs(group, bytes, scale, watch);
  }

  void reduce_runs(GlooGroup& group, std::size_t bytes, double scale, Watch& watch) {
    const DType dtype = runs_.front().dtype;
    const auto members = static_cast<std::size_t>(group.size());
    const std::size_t length = ((bytes / size_of(dtype)) + members - 1) / members;
    const std::size_t slice_bytes = length * size_of(dtype);
    reserve(slice_bytes * members);
    sent_.assign(members, static_cast<std::int64_t>(slice_bytes));
    received_ = sent_;

    std::byte* to = out_.data.get();
    for (const View& run : runs_) put(run, to);
    exchange(group, watch);
    const View sum(out_.data.get(), length, dtype);
    device().sum_rows(sum, {in_.data.get(), length * members, dtype}, scale, {});
    to = out_.data.get() + slice_bytes;
    for (std::size_t r = 1; r < members; ++r) put(sum, to);
    exchange(group, watch);
    const std::byte* from = in_.data.get();
    for (const View& run : runs_) take(run, from);
    runs_.clear();
  }

  void reduce_scatter(std::span<const int> ranks, View view, Bounds bounds, double scale,
                      Watch& watch) {
    GlooGroup& group = groups_->group(ranks, watch);
    const View own = slice_of(view, bounds, group.rank());
    send_to_owners(group, view, bounds, watch, [&](std::size_t offset, std::size_t count) {
      const ConstView rows(in_.data.get(), count * ranks.size(), view.dtype);
      device().sum_rows(own.slice(offset, count), rows, scale, {});
    });
  }

  void all_to_all(std::span<const int> ranks, ConstView send, Bounds bounds, View receive,
                  Watch& watch) {
    GlooGroup& group = groups_->group(ranks, watch);
    const std::size_t length = slice_of(send, bounds, group.rank()).count;
    send_to_owners(group, send, bounds, watch, [&](std::size_t offset, std::size_t count) {
      const std::byte* from = in_.data.get();
      for (std::size_t r = 0; r < ranks.size(); ++r)
        take(receive.slice((r * length) + offset, count), from);
    });
  }

  void all_gather(std::span<const int> ranks, View view, Bounds bounds, Watch& watch) {
    GlooGroup& group = groups_->group(ranks, watch);
    for_each_round(view, bounds, [&](auto part, std::size_t /*offset*/) {
      std::byte* to = out_.data.get();
      for (int r = 0; r < group.size(); ++r) {
        sent_.push_back(put(part(group.rank()), to));
        received_.push_back(static_cast<std::int64_t>(part(r).bytes()));
      }
      exchange(group, watch);
      const std::byte* from = in_.data.get();
      for (int r = 0; r < group.size(); ++r) take(part(r), from);
    });
  }

  /// Calls `round(part, offset)` until the longest slice is covered. `part(r)` is what this round
  /// covers of slice `r`, and may be empty.
  template <class Void, class Round>
  void for_each_round(BasicView<Void> view, Bounds bounds, Round round) {
    const std::size_t slices = bounds.size() - 1;
    std::size_t longest = 0;
    for (std::size_t r = 0; r < slices; ++r) longest = std::max(longest, bounds[r + 1] - bounds[r]);
    const std::size_t stride =
        std::min(longest, std::max<std::size_t>(chunk_bytes / size_of(view.dtype) / slices, 1));
    for (std::size_t offset = 0; offset < longest; offset += stride) {
      reserve(stride * size_of(view.dtype) * slices);
      sent_.clear();
      received_.clear();
      const auto part = [&](int r) {
        const BasicView<Void> slice = slice_of(view, bounds, r);
        const std::size_t begin = std::min(offset, slice.count);
        return slice.slice(begin, std::min(stride, slice.count - begin));
      };
      round(part, offset);
    }
  }

  /// After each round, `in_` has a row from each of the group's ranks for `use(offset, count)`.
  template <class Use>
  void send_to_owners(GlooGroup& group, ConstView send, Bounds bounds, Watch& watch, Use use) {
    for_each_round(send, bounds, [&](auto part, std::size_t offset) {
      std::byte* to = out_.data.get();
      for (int r = 0; r < group.size(); ++r) sent_.push_back(put(part(r), to));
      const ConstView own = part(group.rank());
      received_.assign(sent_.size(), static_cast<std::int64_t>(own.bytes()));
      exchange(group, watch);
      if (own.count > 0) use(offset, own.count);
    });
  }

  const char* name_;
  std::unique_ptr<GlooGroups> groups_;
  int rank_;
  int size_;
  GlooMemory out_;
  GlooMemory in_;
  std::vector<std::int64_t> sent_;
  std::vector<std::int64_t> received_;
  std::vector<View> runs_;
  std::size_t bytes_sent_ = 0;
};

}  // namespace gradsync::detail
