#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/c10d/groups.hpp"
#include "gradsync/core/backend.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::backend {

/// Host memory, over private Gloo groups with the ranks of a PyTorch process group.
///
/// Slices are summed in rank order, so the bits equal those of the other host backends. Gloo only
/// touches this backend's own staging memory, because work that has failed cannot be cancelled.
/// The backends of one store must be opened in the same order on every rank. No constructor is
/// collective. If SIGPIPE would end the process, `open` gives it a handler that does nothing.
class C10d {
 public:
  using Store = c10::intrusive_ptr<c10d::Store>;
  /// Makes a Gloo group: `connect(store, rank, size, timeout)`. It runs on a thread of the
  /// backend's.
  using Connect = detail::C10dGroups::Connect;

  /// With the ranks and options of a `c10d::ProcessGroupGloo`, whose own connections it leaves
  /// alone. `store` is one that just these ranks use, such as the group's.
  template <std::derived_from<c10d::Backend> Gloo>
  C10d(const c10::intrusive_ptr<Gloo>& group, Store store)
      : C10d(std::move(store), group->getRank(), group->getSize(),
             [like = group->getOptions()](const Store& keys, int rank, int size,
                                          std::chrono::milliseconds timeout) {
               auto options = Gloo::Options::create(timeout);
               options->devices = like->devices;
               options->threads = 1;
               return c10::make_intrusive<Gloo>(keys, rank, size, std::move(options));
             }) {}

  /// For a caller that makes Gloo groups in its own way, such as one whose group is NCCL's.
  C10d(Store store, int rank, int size, Connect connect) : rank_(rank), size_(size) {
    if (!store || !connect) throw UsageError("a c10d backend needs a store and a way to connect.");
    if (rank < 0 || rank >= size) {
      throw UsageError(detail::cat("a group of ", size, " ranks has no rank ", rank, "."));
    }
    groups_ =
        std::make_unique<detail::C10dGroups>(std::move(store), rank, size, std::move(connect));
  }

  /// A backend with the same ranks, for another reducer.
  [[nodiscard]] C10d duplicate() const {
    if (!groups_) throw UsageError("duplicate a c10d backend before moving it into a reducer.");
    return {groups_->duplicate(), rank_, size_};
  }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] static Device& device() { return host_device(); }

  /// The data that was given to Gloo for other ranks. Gloo broadcasts down a binomial tree.
  [[nodiscard]] std::size_t total_bytes_sent() const noexcept { return bytes_sent_; }

  void open(Watch& watch) {
    if (!groups_) throw UsageError("this c10d backend is in use. Give each reducer a duplicate.");
    groups_->open(watch);
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    groups_->collective([&] { sum_among(groups_->everyone(), views, scale, watch); });
  }

  void all_reduce_among(std::span<const int> ranks, std::span<const View> views, double scale,
                        Watch& watch) {
    groups_->continue_collective([&] { sum_among(ranks, views, scale, watch); });
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    groups_->collective([&] {
      const View own = slice_of(view, bounds, rank_);
      send_to_owners(view, bounds, watch, [&](std::size_t offset, std::size_t count) {
        const ConstView rows(in_.data_ptr(), count * ranks(), view.dtype);
        device().sum_rows(own.slice(offset, count), rows, scale, {});
      });
    });
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    groups_->collective([&] {
      const std::size_t length = slice_of(send, bounds, rank_).count;
      send_to_owners(send, bounds, watch, [&](std::size_t offset, std::size_t count) {
        const std::byte* from = bytes_of(in_);
        for (std::size_t r = 0; r < ranks(); ++r)
          take(receive.slice((r * length) + offset, count), from);
      });
    });
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    groups_->collective([&] {
      for_each_round(view, bounds, [&](auto part, std::size_t /*offset*/) {
        std::byte* to = bytes_of(out_);
        for (int r = 0; r < size_; ++r) {
          sent_.push_back(put(part(rank_), to));
          received_.push_back(static_cast<std::int64_t>(part(r).bytes()));
        }
        exchange(everyone(watch), watch);
        const std::byte* from = bytes_of(in_);
        for (int r = 0; r < size_; ++r) take(part(r), from);
      });
    });
  }

  void broadcast(View view, int root, Watch& watch) {
    groups_->collective([&] {
      const View all = view.reinterpret(DType::u8);
      // Not kept: under shared memory, the first broadcast is all that Gloo ever carries in bulk.
      const at::Tensor staging =
          at::empty({static_cast<std::int64_t>(std::min(chunk_bytes, all.count))}, at::kByte);
      for (std::size_t offset = 0; offset < all.count; offset += chunk_bytes) {
        const View part = all.slice(offset, std::min(chunk_bytes, all.count - offset));
        if (rank_ == root) std::memcpy(staging.data_ptr(), part.data, part.count);
        std::vector<at::Tensor> tensors{head(staging, part.count)};
        c10d::BroadcastOptions options;
        options.rootRank = root;
        groups_->run(watch, [&] { return everyone(watch).broadcast(tensors, options); });
        if (rank_ != root) std::memcpy(part.data, staging.data_ptr(), part.count);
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
      std::memcpy(out_.data_ptr(), words.data(), words.size_bytes());
      std::vector<at::Tensor> tensors{head(out_, words.size_bytes()).view(at::kLong)};
      c10d::AllreduceOptions options;
      options.reduceOp = c10d::ReduceOp::BOR;
      groups_->run(watch, [&] { return everyone(watch).allreduce(tensors, options); });
      std::memcpy(words.data(), out_.data_ptr(), words.size_bytes());
    });
  }

  void abort(std::string_view reason) noexcept {
    if (groups_) groups_->abort(reason);
  }
  void abort(const detail::Departure& departure) noexcept {
    if (groups_) groups_->leave(departure.rank, departure.reason);
  }

  /// Throws if a peer has failed, for a rank that is waiting somewhere else.
  void poll() {
    groups_->continue_collective([&] { groups_->check_notices(); });
  }

  std::vector<int> roll_call() { return groups_->roll_call(); }

 private:
  static constexpr std::size_t chunk_bytes = std::size_t{4} << 20U;
  // Each round carries all the words, whereas Gloo's ring sends them twice in all. That matters
  // more than the rounds for the row sets of a large sparse table.
  static constexpr std::size_t most_disseminated_bytes = std::size_t{256} << 10U;

  C10d(std::unique_ptr<detail::C10dGroups> links, int rank, int size)
      : groups_(std::move(links)), rank_(rank), size_(size) {}

  [[nodiscard]] std::size_t ranks() const noexcept { return static_cast<std::size_t>(size_); }
  c10d::Backend& everyone(Watch& watch) { return groups_->group(groups_->everyone(), watch); }

  static std::byte* bytes_of(const at::Tensor& staging) {
    return static_cast<std::byte*>(staging.data_ptr());
  }
  static at::Tensor head(const at::Tensor& staging, std::size_t bytes) {
    return staging.narrow(0, 0, static_cast<std::int64_t>(bytes));
  }
  static std::int64_t put(ConstView from, std::byte*& to) {
    to = std::copy_n(static_cast<const std::byte*>(from.data), from.bytes(), to);
    return static_cast<std::int64_t>(from.bytes());
  }
  static void take(View to, const std::byte*& from) {
    std::copy_n(from, to.bytes(), static_cast<std::byte*>(to.data));
    from += to.bytes();
  }

  void reserve(std::size_t bytes) {
    if (out_.defined() && out_.nbytes() >= bytes) return;
    const c10::InferenceMode ordinary(false);  // the tensors outlive the caller's mode
    out_ = at::zeros({static_cast<std::int64_t>(bytes)}, at::kByte);
    in_ = at::zeros({static_cast<std::int64_t>(bytes)}, at::kByte);
  }

  /// Sends the next `sent_[r]` bytes of `out_` to rank `r`, and gets `received_[r]` into `in_`.
  void exchange(c10d::Backend& group, Watch& watch) {
    const auto total = [](const std::vector<std::int64_t>& sizes) {
      return static_cast<std::size_t>(std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0}));
    };
    at::Tensor out = head(out_, total(sent_));
    at::Tensor in = head(in_, total(received_));
    std::vector<std::int64_t> sent = sent_;  // Gloo moves from these
    std::vector<std::int64_t> received = received_;
    groups_->run(watch, [&] { return group.alltoall_base(in, out, received, sent); });
    bytes_sent_ +=
        total(sent_) - static_cast<std::size_t>(sent_[static_cast<std::size_t>(group.getRank())]);
  }

  void sum_among(std::span<const int> ranks, std::span<const View> views, double scale,
                 Watch& watch) {
    c10d::Backend& group = groups_->group(ranks, watch);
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

  void reduce_runs(c10d::Backend& group, std::size_t bytes, double scale, Watch& watch) {
    const DType dtype = runs_.front().dtype;
    const auto members = static_cast<std::size_t>(group.getSize());
    const std::size_t length = ((bytes / size_of(dtype)) + members - 1) / members;
    const std::size_t slice_bytes = length * size_of(dtype);
    reserve(slice_bytes * members);
    sent_.assign(members, static_cast<std::int64_t>(slice_bytes));
    received_ = sent_;

    std::byte* to = bytes_of(out_);
    for (const View& run : runs_) put(run, to);
    exchange(group, watch);
    const View sum(out_.data_ptr(), length, dtype);
    device().sum_rows(sum, {in_.data_ptr(), length * members, dtype}, scale, {});
    to = bytes_of(out_) + slice_bytes;
    for (std::size_t r = 1; r < members; ++r) put(sum, to);
    exchange(group, watch);
    const std::byte* from = bytes_of(in_);
    for (const View& run : runs_) take(run, from);
    runs_.clear();
  }

  /// Calls `round(part, offset)` until the longest slice is covered. `part(r)` is what this round
  /// covers of rank `r`'s slice, and may be empty.
  template <class Void, class Round>
  void for_each_round(BasicView<Void> view, Bounds bounds, Round round) {
    std::size_t longest = 0;
    for (int r = 0; r < size_; ++r) {
      longest = std::max(longest, slice_of(view, bounds, r).count);
    }
    const std::size_t stride =
        std::min(longest, std::max<std::size_t>(chunk_bytes / size_of(view.dtype) / ranks(), 1));
    for (std::size_t offset = 0; offset < longest; offset += stride) {
      reserve(stride * size_of(view.dtype) * ranks());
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

  /// After each round, `in_` has a row from each rank for `use(offset, count)`.
  template <class Use>
  void send_to_owners(ConstView send, Bounds bounds, Watch& watch, Use use) {
    for_each_round(send, bounds, [&](auto part, std::size_t offset) {
      std::byte* to = bytes_of(out_);
      for (int r = 0; r < size_; ++r) sent_.push_back(put(part(r), to));
      received_.assign(ranks(), static_cast<std::int64_t>(part(rank_).bytes()));
      exchange(everyone(watch), watch);
      if (part(rank_).count > 0) use(offset, part(rank_).count);
    });
  }

  std::unique_ptr<detail::C10dGroups> groups_;
  int rank_;
  int size_;
  at::Tensor out_;
  at::Tensor in_;
  std::vector<std::int64_t> sent_;
  std::vector<std::int64_t> received_;
  std::vector<View> runs_;
  std::size_t bytes_sent_ = 0;
};

static_assert(SlicingBackend<C10d> && SubgroupBackend<C10d>);

}  // namespace gradsync::backend
