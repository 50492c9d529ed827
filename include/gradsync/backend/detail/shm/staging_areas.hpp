#pragma once

#include <cstddef>

namespace gradsync::detail {

/// Shared memory in which each rank of a host shows data to the others, one round after another. A
/// round is: write `next`, pass a barrier, call `advance`, and read `of`.
///
/// A rank has two areas and takes them in turn: a peer may still read the last when it writes the
/// next, but not when it writes the one after. Two ranks swap their areas instead. Each then writes
/// to lines that its own cache holds, which is up to twice as fast.
class StagingAreas {
 public:
  static constexpr std::size_t total_bytes(std::size_t area_bytes, std::size_t ranks) noexcept {
    return area_bytes * (ranks == 2 ? 2 : 2 * ranks);
  }

  StagingAreas(std::byte* memory, std::size_t area_bytes, int rank, int size) noexcept
      : memory_(memory), area_bytes_(area_bytes), rank_(rank), size_(size) {}

  [[nodiscard]] std::byte* next() const noexcept { return area(rank_, rounds_); }
  void advance() noexcept { ++rounds_; }
  /// One of two ranks must not touch its own, which the other is free to overwrite.
  [[nodiscard]] std::byte* of(int rank) const noexcept { return area(rank, rounds_ - 1); }

 private:
  [[nodiscard]] std::byte* area(int rank, std::size_t round) const noexcept {
    const auto r = static_cast<std::size_t>(rank);
    return memory_ + (area_bytes_ * (size_ == 2 ? (r + round) % 2 : (2 * r) + (round % 2)));
  }

  std::byte* memory_;
  std::size_t area_bytes_;
  int rank_;
  int size_;
  std::size_t rounds_ = 0;
};

}  // namespace gradsync::detail
