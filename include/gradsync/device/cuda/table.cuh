#pragma once

#include <cstddef>
#include <cstdint>

#include "gradsync/device/cuda/access.cuh"
#include "gradsync/device/cuda/launch.cuh"

namespace gradsync::detail::gpu {

/// How tensors are cut into work. A block takes one tile: `Unroll` 16-byte accesses a thread, all
/// in flight before the first is used. Longer tensors than `Longest` elements take several entries,
/// so that kernels index with 32 bits. bench/cuda compares variants.
template <unsigned Threads, unsigned Unroll, std::size_t Longest = std::size_t{1} << 30U>
struct Tiling {
  static constexpr unsigned threads = Threads;
  static constexpr unsigned unroll = Unroll;
  static constexpr unsigned tile_bytes = Threads * Unroll * vector_bytes;
  static constexpr std::size_t longest = Longest;
};

using DefaultTiling = Tiling<256, 4>;

/// A launch copies its whole table, so few tensors get a small one. The large one nearly fills the
/// 32,764 bytes that a kernel's parameters may take.
inline constexpr unsigned small_table = 64;
inline constexpr unsigned large_table = 896;

/// The tensors of one launch, passed by value so that nothing is uploaded or kept alive.
template <class Entry, unsigned Capacity>
struct Table {
  Array<Entry, Capacity> entries;
  Array<std::uint32_t, Capacity> ends;  ///< Tiles up to and including each entry.
  unsigned size = 0;

  [[nodiscard]] GRADSYNC_ELEMENT std::uint32_t tiles() const {
    return size == 0 ? 0 : ends[size - 1];
  }

  /// The entry that `tile` belongs to. `tile` becomes the position within it.
  GRADSYNC_DEVICE const Entry& find(std::uint32_t& tile) const {
    unsigned low = 0;
    for (unsigned high = size - 1; low < high;) {
      const unsigned middle = (low + high) / 2;
      if (ends[middle] <= tile) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    if (low > 0) tile -= ends[low - 1];
    return entries[low];
  }

  /// Takes each entry from `list(add)`, and calls `run()` whenever the table is full or complete.
  template <class List, class Run>
  void fill(const List& list, const Run& run) {
    list([&](const Entry& entry, std::size_t entry_tiles) {
      if (size == Capacity) {
        run();
        size = 0;
      }
      entries[size] = entry;
      ends[size] = tiles() + static_cast<std::uint32_t>(entry_tiles);
      ++size;
    });
    if (size > 0) run();
  }
};

struct Workload {
  std::size_t entries = 0;
  std::size_t tiles = 0;
};

template <class List>
Workload workload_of(const List& list) {
  Workload workload;
  list([&](const auto& /*entry*/, std::size_t tiles) {
    ++workload.entries;
    workload.tiles += tiles;
  });
  return workload;
}

}  // namespace gradsync::detail::gpu
