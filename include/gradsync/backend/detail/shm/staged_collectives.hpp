#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/shm/host_group.hpp"
#include "gradsync/device/host/copy.hpp"

namespace gradsync::detail {

/// Collectives on memory that the other ranks of a host cannot read. In each round, every rank
/// copies a chunk to its staging area, and all meet at a barrier that compares `call`.
class StagedCollectives {
 public:
  explicit StagedCollectives(HostGroup& group)
      : group_(group),
        rank_(group.local_rank()),
        size_(group.size()),
        areas_(group.data_areas()),
        word_areas_(group.word_areas()),
        sources_(static_cast<std::size_t>(size_)) {}

  /// Whether each rank should sum all of the data itself, which takes one barrier and not two.
  [[nodiscard]] bool sums_alone(std::size_t bytes) const noexcept {
    return bytes * sources_.size() <= most_summed_alone;
  }

  /// Whether a slicing collective is faster staged than in place, where it takes two barriers.
  [[nodiscard]] bool slices_faster(ConstView view) const noexcept {
    return size_ == 2 && view.bytes() <= chunk_bytes;
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    // Areas of their own, so that a step's data finds its areas where the last step left them.
    const bool few = words.size_bytes() <= HostGroup::word_area_bytes;
    StagingAreas& areas = few ? word_areas_ : areas_;
    constexpr std::size_t most = chunk_bytes / sizeof(std::uint64_t);
    for (std::size_t first = 0; first < words.size(); first += most) {
      const auto part = words.subspan(first, std::min(most, words.size() - first));
      copy(areas.next(), part.data(), part.size_bytes());
      meet(areas, words.size(), watch);
      if (size_ <= 2 || sums_alone(part.size_bytes())) {
        for (int r = 0; r < size_; ++r) {
          const auto* theirs = reinterpret_cast<const std::uint64_t*>(areas.of(r));
          for (std::size_t i = 0; r != rank_ && i < part.size(); ++i) part[i] |= theirs[i];
        }
        continue;
      }
      group_.collectives().combine_bits([&](int r, std::size_t) -> void* { return areas.of(r); },
                                        View(areas.of(rank_), part.size(), DType::i64));
      group_.barrier().wait(watch);
      copy(part.data(), areas.of(rank_), part.size_bytes());
    }
  }

  void all_reduce(std::uint64_t call, std::span<const View> views, double scale, Watch& watch) {
    std::size_t bytes = 0;
    runs_.clear();
    // Small views share a round, and large ones take several.
    for (View rest : views) {
      while (rest.count > 0) {
        if (bytes == 0 && size_ == 2 && rest.dtype == DType::f32 &&
            rest.bytes() >= 2 * chunk_bytes) {
          rest = reduce_whole_chunks(call, rest, scale, watch);
          continue;
        }
        const std::size_t count = std::min(rest.count, (chunk_bytes - bytes) / size_of(rest.dtype));
        bytes += runs_.emplace_back(rest.slice(0, count)).bytes();
        rest = rest.slice(count, rest.count - count);
        if (bytes == chunk_bytes) reduce_runs(call, std::exchange(bytes, 0), scale, watch);
      }
    }
    if (bytes > 0) reduce_runs(call, bytes, scale, watch);
  }

  void reduce_scatter(std::uint64_t call, View view, Bounds bounds, double scale, Watch& watch) {
    const View own = slice_of(view, bounds, rank_);
    send_to_owners(call, view, bounds, watch, [&](std::size_t offset, std::size_t count) {
      const View sum = own.slice(offset, count);
      sum_into({{&sum.data, 1}, sources_.data(), sources_.size()}, count, view.dtype, scale);
    });
  }

  void all_to_all(std::uint64_t call, ConstView send, Bounds bounds, View receive, Watch& watch) {
    const std::size_t length = slice_of(send, bounds, rank_).count;
    send_to_owners(call, send, bounds, watch, [&](std::size_t offset, std::size_t count) {
      for (std::size_t r = 0; r < sources_.size(); ++r) {
        const View to = receive.slice((r * length) + offset, count);
        copy(to.data, sources_[r], to.bytes());
      }
    });
  }

  void all_gather(std::uint64_t call, View view, Bounds bounds, Watch& watch) {
    const std::size_t stride = chunk_bytes / size_of(view.dtype);
    for (std::size_t offset = 0; offset < longest(bounds); offset += stride) {
      const View own = part(view, bounds, rank_, offset, stride);
      copy(areas_.next(), own.data, own.bytes());
      meet(areas_, call, watch);
      for (int r = 0; r < size_; ++r) {
        const View theirs = part(view, bounds, r, offset, stride);
        if (r == rank_ || theirs.count == 0) continue;
        copy_bytes(theirs.data, areas_.of(r), theirs.bytes(), view.bytes() >= least_streamed);
      }
    }
  }

  void broadcast(std::uint64_t call, View view, int root, Watch& watch) {
    for (std::size_t offset = 0; offset < view.bytes(); offset += chunk_bytes) {
      std::byte* const own = static_cast<std::byte*>(view.data) + offset;
      const std::size_t bytes = std::min(chunk_bytes, view.bytes() - offset);
      if (rank_ == root) copy(areas_.next(), own, bytes);
      meet(areas_, call, watch);
      if (rank_ != root) copy(own, areas_.of(root), bytes);
    }
  }

 private:
  static constexpr std::size_t chunk_bytes = HostGroup::data_area_bytes;
  static constexpr std::size_t most_summed_alone = std::size_t{64} << 10U;
  static constexpr std::size_t least_streamed = std::size_t{2} << 20U;

  void meet(StagingAreas& areas, std::uint64_t call, Watch& watch) {
    areas.advance();
    group_.agree({call, 0}, watch);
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

  /// For two ranks, which swap their areas: the loop that sums the peer's chunk puts this rank's
  /// next one in its place, so that both cross memory at once. Returns what is left of the view.
  View reduce_whole_chunks(std::uint64_t call, View view, double scale, Watch& watch) {
    constexpr std::size_t length = chunk_bytes / sizeof(float);
    copy(areas_.next(), view.data, chunk_bytes);
    while (view.count >= length) {
      meet(areas_, call, watch);
      const std::array<void*, 2> targets{view.data, areas_.of(1 - rank_)};
      const std::array<const void*, 2> sources{targets[rank_ == 0 ? 0 : 1],
                                               targets[rank_ == 0 ? 1 : 0]};
      view = view.slice(length, view.count - length);
      const bool more = view.count >= length;
      sum_into({.targets = {targets.data(), more ? 2U : 1U},
                .sources = sources.data(),
                .source_count = 2,
                .refill = more ? view.data : nullptr},
               length, DType::f32, scale);
    }
    return view;
  }

  void reduce_runs(std::uint64_t call, std::size_t bytes, double scale, Watch& watch) {
    std::byte* to = areas_.next();
    for (const View& run : runs_) to += copy(to, run.data, run.bytes());
    meet(areas_, call, watch);
    const DType dtype = runs_.front().dtype;
    std::size_t done = 0;
    // Two ranks read as much of each other's memory either way.
    if (size_ <= 2 || sums_alone(bytes)) {
      for (const View& run : runs_) {
        for (int r = 0; r < size_; ++r) {
          sources_[static_cast<std::size_t>(r)] = r == rank_ ? run.data : areas_.of(r) + done;
        }
        sum_into({{&run.data, 1}, sources_.data(), sources_.size()}, run.count, dtype, scale);
        done += run.bytes();
      }
    } else {
      const View staged(areas_.of(rank_), bytes / size_of(dtype), dtype);
      group_.collectives().all_reduce([&](int r, std::size_t) { return areas_.of(r); },
                                      {&staged, 1}, scale);
      group_.barrier().wait(watch);
      for (const View& run : runs_) done += copy(run.data, areas_.of(rank_) + done, run.bytes());
    }
    runs_.clear();
  }

  /// In each round, `sources_` has `count` elements of each rank's for `use(offset, count)`.
  template <class Use>
  void send_to_owners(std::uint64_t call, ConstView send, Bounds bounds, Watch& watch, Use use) {
    // Two ranks need one row each, and the same one stays in their caches.
    const std::size_t row_bytes = chunk_bytes / (size_ == 2 ? 1 : sources_.size()) / 8 * 8;
    const auto row = [&](std::byte* area, int owner) {
      return area + (size_ == 2 ? 0 : static_cast<std::size_t>(owner) * row_bytes);
    };
    const std::size_t stride = row_bytes / size_of(send.dtype);
    for (std::size_t offset = 0; offset < longest(bounds); offset += stride) {
      for (int r = 0; r < size_; ++r) {
        const ConstView theirs = part(send, bounds, r, offset, stride);
        if (r != rank_) copy(row(areas_.next(), r), theirs.data, theirs.bytes());
      }
      meet(areas_, call, watch);
      const ConstView own = part(send, bounds, rank_, offset, stride);
      for (int r = 0; r < size_; ++r) {
        sources_[static_cast<std::size_t>(r)] = r == rank_ ? own.data : row(areas_.of(r), rank_);
      }
      if (own.count > 0) use(offset, own.count);
    }
  }

  HostGroup& group_;
  int rank_;
  int size_;
  StagingAreas areas_;
  StagingAreas word_areas_;
  std::vector<const void*> sources_;
  std::vector<View> runs_;  ///< What one round of an all-reduce carries.
};

}  // namespace gradsync::detail
