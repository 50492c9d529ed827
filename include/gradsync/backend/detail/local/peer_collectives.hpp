#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "gradsync/core/backend.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::detail {

/// Calls `visit(index, offset, count)` for each segment of part `part` out of `parts` nearly equal
/// parts of the views, taken end to end. Parts begin at multiples of 64 elements.
template <class Visit>
void for_each_segment(std::span<const View> views, int part, int parts, Visit visit) {
  std::size_t total = 0;
  for (const View& view : views) total += view.count;
  const auto shares = static_cast<std::size_t>(parts);
  const std::size_t length = (((total + shares - 1) / shares) + 63) / 64 * 64;
  const std::size_t begin = length * static_cast<std::size_t>(part);
  std::size_t position = 0;
  for (std::size_t i = 0; i < views.size(); position += views[i++].count) {
    const std::size_t from = std::max(begin, position);
    const std::size_t to = std::min(begin + length, position + views[i].count);
    if (from < to) visit(i, from - position, to - from);
  }
}

[[noreturn]] inline void throw_different_collectives() {
  throw MismatchError(
      "the ranks are in different collectives. Check that every rank makes the same collective "
      "calls, and finishes the same number of steps");
}

/// One rank's share of the collectives among ranks that can address each other's memory. The caller
/// puts a barrier before and after each. `peer(rank, index)` is where that rank's view `index`
/// lies.
class PeerCollectives {
 public:
  PeerCollectives() = default;
  PeerCollectives(int rank, int size)
      : rank_(rank), size_(size), addresses_(static_cast<std::size_t>(size)) {}

  /// Sums a segment of view `index` over the ranks, into every rank's memory or only this one's.
  template <class Peer>
  void sum(Peer peer, std::size_t index, std::size_t offset, std::size_t count, DType dtype,
           double scale, bool share, Rounding rounding = Rounding::none) {
    if (count == 0) return;
    for (int r = 0; r < size_; ++r) {
      addresses_[static_cast<std::size_t>(r)] = at(peer(r, index), offset * size_of(dtype));
    }
    const std::span<void* const> all(addresses_);
    const auto targets = share ? all : all.subspan(static_cast<std::size_t>(rank_), 1);
    sum_into({targets, all.data(), all.size(), 0, rounding}, count, dtype, scale);
  }

  template <class Peer>
  void all_reduce(Peer peer, std::span<const View> views, double scale) {
    if (size_ == 1 && scale == 1) return;
    for_each_segment(views, rank_, size_, [&](std::size_t i, std::size_t offset, std::size_t n) {
      sum(peer, i, offset, n, views[i].dtype, scale, true);
    });
  }

  template <class Peer>
  void reduce_scatter(Peer peer, View view, Bounds bounds, double scale) {
    sum(peer, 0, bounds[static_cast<std::size_t>(rank_)], slice_of(view, bounds, rank_).count,
        view.dtype, scale, false);
  }

  template <class Peer>
  void all_gather(Peer peer, View view, Bounds bounds) const {
    for (int r = 0; r < size_; ++r) {
      const View theirs(peer(r, 0), view.count, view.dtype);
      run_transfer({slice_of(view, bounds, r), slice_of(theirs, bounds, r)});
    }
  }

  /// `peer` gives the ranks' `send`.
  template <class Peer>
  void all_to_all(Peer peer, ConstView send, Bounds bounds, View receive) const {
    for (int r = 0; r < size_; ++r) {
      const View part = slice_of(View(peer(r, 0), send.count, send.dtype), bounds, rank_);
      run_transfer({receive.slice(static_cast<std::size_t>(r) * part.count, part.count), part});
    }
  }

  template <class Peer>
  void broadcast(Peer peer, View view, int root) const {
    run_transfer({view, View(peer(root, 0), view.count, view.dtype)});
  }

  /// ORs `words`, a view of 64-bit integers, over the ranks.
  template <class Peer>
  void combine_bits(Peer peer, View words) const {
    for_each_segment({&words, 1}, rank_, size_, [&](std::size_t, std::size_t first, std::size_t n) {
      auto* mine = static_cast<std::uint64_t*>(words.data) + first;
      const auto of = [&](int r) { return static_cast<std::uint64_t*>(peer(r, 0)) + first; };
      for (int r = 0; r < size_; ++r) {
        const std::uint64_t* theirs = of(r);
        for (std::size_t i = 0; i < n; ++i) mine[i] |= theirs[i];
      }
      for (int r = 0; r < size_; ++r) {
        if (r != rank_) std::memcpy(of(r), mine, n * sizeof(*mine));
      }
    });
  }

 private:
  static void* at(void* base, std::size_t bytes) noexcept {
    return static_cast<std::byte*>(base) + bytes;
  }

  int rank_ = 0;
  int size_ = 1;
  std::vector<void*> addresses_;
};

}  // namespace gradsync::detail
