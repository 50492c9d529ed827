#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/module_state.hpp"

namespace gradsync::detail::autograd {

/// A tensor without gaps, of which rank `r` has the elements from `bounds[r]` to `bounds[r + 1]`,
/// counted in the order of memory.
using ShardedTensor = std::pair<at::Tensor, std::vector<std::size_t>>;

/// The collectives of a sharded optimizer, on a reducer's channel between its steps.
class ShardExchange {
 public:
  ShardExchange(Channel& channel, at::Device device) : channel_(channel), device_(device) {}

  /// Collective: copies each rank's shards to the others. On a GPU it is queued behind what is on
  /// PyTorch's stream, and runs beside what comes later, until `finish_gather`.
  void start_gather(std::span<const ShardedTensor> tensors) {
    for (const auto& [tensor, bounds] : tensors) require_shards(tensor, bounds);
    if (channel_.size() == 1) return;
    channel_.label({"the sharded optimizer's all-gather", Activity::no_step});
    channel_.device().order(current_stream(device_), channel_.stream());
    channel_.fail_if_throws([&] {
      for (const auto& [tensor, bounds] : tensors) {
        bounds_.clear();
        for (const std::size_t bound : bounds) bounds_.push_back(bound * tensor.itemsize());
        const View bytes = view_of(tensor).reinterpret(DType::u8);
        bytes.count > slot_bytes() ? channel_.all_gather(bytes, bounds_) : pack(bytes);
      }
      flush();
    });
  }

  void finish_gather() { channel_.device().order(channel_.stream(), current_stream(device_)); }

  /// Collective: the bitwise OR of the ranks' words, on the host.
  std::vector<std::uint64_t> combine_bits(std::vector<std::uint64_t> words) {
    channel_.label({"the sharded optimizer's step", Activity::no_step});
    if (channel_.size() > 1) channel_.combine_bits(words);
    return words;
  }

  /// The sum of the squares of this rank's tensors, which have no gaps, as one fp64 on the device.
  at::Tensor squared_norm(std::span<const at::Tensor> tensors) {
    std::vector<View> views;
    for (const at::Tensor& tensor : tensors) {
      require_dense(tensor);
      if (tensor.numel() > 0) views.push_back(view_of(tensor));
    }
    at::Tensor sum = at::empty({}, at::TensorOptions(at::kDouble).device(device_));
    on_channel(channel_, device_, [&] {
      channel_.device().measure(views, 1, sum.mutable_data_ptr<double>(), channel_.stream());
    });
    return sum;
  }

 private:
  /// A larger tensor is gathered where it lies. Smaller ones share a collective, in which each rank
  /// has this much room: on the host it stays in the cache, and on a GPU it keeps the calls few.
  [[nodiscard]] std::size_t slot_bytes() const noexcept {
    const std::size_t total = std::size_t{is_gpu(device_) ? 16U : 1U} << 20U;
    return round_up(total / ranks(), 64);
  }
  [[nodiscard]] std::size_t ranks() const noexcept {
    return static_cast<std::size_t>(channel_.size());
  }

  void require_dense(const at::Tensor& tensor) const {
    if (!is_plain(tensor) || !tensor.is_non_overlapping_and_dense() || tensor.device() != device_) {
      throw UsageError(cat("a sharded tensor must be dense, and on ", device_.str(), "."));
    }
  }

  void require_shards(const at::Tensor& tensor, Bounds bounds) const {
    require_dense(tensor);
    if (bounds.size() != ranks() + 1 || bounds.front() != 0 || !std::ranges::is_sorted(bounds) ||
        std::cmp_not_equal(bounds.back(), tensor.numel())) {
      throw UsageError("a tensor's shards must cover it, in the order of the ranks.");
    }
  }

  /// Queues the shards that `bounds_` describes for the next `flush`.
  void pack(View bytes) {
    const auto overflows = [&](std::size_t r) {
      return filled_[r] + bounds_[r + 1] - bounds_[r] > slot_bytes();
    };
    filled_.resize(ranks());
    for (std::size_t r = 0; r < ranks(); ++r) {
      if (overflows(r)) flush();
    }
    for (std::size_t r = 0; r < ranks(); ++r) {
      const View shard = bytes.slice(bounds_[r], bounds_[r + 1] - bounds_[r]);
      if (shard.count > 0) packed_.push_back({shard, r, filled_[r]});
      filled_[r] += round_up(shard.count, 16);
    }
  }

  /// The ranks' parts are padded to one length, which NCCL needs for a single all-gather.
  void flush() {
    if (packed_.empty()) return;
    if (scratch_.get() == nullptr) scratch_ = channel_.allocate(slot_bytes() * ranks());
    const std::size_t length = std::ranges::max(filled_);
    const View scratch(scratch_.get(), length * ranks(), DType::u8, memory_of(device_));
    const auto copy = [&](bool inward) {
      transfers_.clear();
      for (const auto& [shard, owner, offset] : packed_) {
        if (std::cmp_equal(owner, channel_.rank()) != inward) continue;
        const View part = scratch.slice((owner * length) + offset, shard.count);
        transfers_.push_back(inward ? Transfer{part, shard} : Transfer{shard, part});
      }
      if (!transfers_.empty()) channel_.device().transfer(transfers_, channel_.stream());
    };
    std::vector<std::size_t> slots;
    for (std::size_t r = 0; r <= ranks(); ++r) slots.push_back(r * length);
    copy(true);
    channel_.all_gather(scratch, slots);
    copy(false);
    filled_.assign(ranks(), 0);
    packed_.clear();
  }

  struct Packed {
    View shard;
    std::size_t owner;
    std::size_t offset;  ///< In the owner's part of the scratch.
  };

  Channel& channel_;
  at::Device device_;
  Buffer scratch_;
  std::vector<std::size_t> bounds_;  ///< Of the tensor in hand, in bytes.
  std::vector<std::size_t> filled_;  ///< By rank.
  std::vector<Packed> packed_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradsync::detail::autograd
