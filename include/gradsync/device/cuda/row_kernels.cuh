#pragma once

// The kernels that add up rows whose keys are sorted.

#include <cstddef>
#include <cstdint>

#include "gradsync/device/cuda/access.cuh"
#include "gradsync/device/cuda/launch.cuh"

namespace gradsync::detail::gpu {

/// Rows of fp32 or fp64, seen in the order of their keys. A thread adds 16 bytes of each row that
/// it visits, and neighbouring threads take neighbouring columns.
struct SortedRows {
  /// Each `chunk` entries with one key are added up first, in parallel. Otherwise a row that comes
  /// thousands of times, as a padding token does, would keep one warp busy long after the others.
  static constexpr unsigned chunk = 64;

  const std::uint32_t* keys;       ///< Ascending.
  const std::uint32_t* positions;  ///< The row of `values` that each key came with.
  const void* values;
  double* chunk_sums;  ///< A row for each whole chunk.
  std::uint32_t count;
  std::size_t width;

  [[nodiscard]] GRADSYNC_DEVICE std::uint32_t key(std::uint32_t entry) const {
    return load<std::uint32_t>(keys + entry);
  }

  /// The first entry whose key is not below `wanted`.
  [[nodiscard]] GRADSYNC_DEVICE std::uint32_t lower_bound(std::uint32_t wanted) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = count; low < high;) {
      const std::uint32_t middle = (low + high) / 2;
      if (key(middle) < wanted) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  /// Whether a whole chunk with one key begins at `entry`.
  [[nodiscard]] GRADSYNC_DEVICE bool has_chunk_at(std::uint32_t entry) const {
    return entry % chunk == 0 && count - entry >= chunk && key(entry) == key(entry + chunk - 1);
  }

  template <class T>
  GRADSYNC_DEVICE void add(Array<double, lanes<T>>& sums, std::uint32_t entry,
                           std::size_t column) const {
    const std::size_t at = (load<std::uint32_t>(positions + entry) * width) + column;
    const auto some = load_some(static_cast<const T*>(values) + at, width - column);
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < lanes<T>; ++i) sums[i] += some[i];
  }
};

/// Adds up each chunk that has one key.
struct ChunkSumsBody {
  static constexpr unsigned threads = 256;

  SortedRows rows;
  DType dtype;  ///< Of the rows.

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    const std::size_t index = (std::size_t{block} * threads) + thread;
    return dtype == DType::f64 ? run<double>(index) : run<float>(index);
  }

 private:
  template <class T>
  GRADSYNC_DEVICE void run(std::size_t index) const {
    const std::size_t row_threads = divide_up(rows.width, lanes<T>);
    const std::size_t chunk = index / row_threads;
    const std::size_t column = index % row_threads * lanes<T>;
    if (chunk >= rows.count / SortedRows::chunk) return;
    const auto first = static_cast<std::uint32_t>(chunk * SortedRows::chunk);
    if (!rows.has_chunk_at(first)) return;
    Array<double, lanes<T>> sums{};
    for (unsigned i = 0; i < SortedRows::chunk; ++i) rows.add<T>(sums, first + i, column);
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < lanes<T>; ++i) {
      if (column + i < rows.width)
        store(rows.chunk_sums + (chunk * rows.width) + column + i, sums[i]);
    }
  }
};

/// Writes every row of the result, so those with no entry need no launch to zero them.
struct RowSumsBody {
  static constexpr unsigned threads = 256;

  SortedRows rows;
  void* to;
  std::size_t to_rows;
  double scale;
  DType dtype;  ///< Of the result.

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    with_floating(dtype,
                  [&](auto type) { run<decltype(type)>((std::size_t{block} * threads) + thread); });
  }

 private:
  template <class To>
  GRADSYNC_DEVICE void run(std::size_t index) const {
    using From = Wide<To>;
    constexpr unsigned width = lanes<From>;
    const std::size_t row_threads = divide_up(rows.width, width);
    const std::size_t row = index / row_threads;
    const std::size_t column = index % row_threads * width;
    if (row >= to_rows) return;

    const auto key = static_cast<std::uint32_t>(row);
    Array<double, width> sums{};
    for (std::uint32_t entry = rows.lower_bound(key);
         entry < rows.count && rows.key(entry) == key;) {
      if (rows.has_chunk_at(entry)) {
        const double* part = rows.chunk_sums + (entry / SortedRows::chunk * rows.width) + column;
        GRADSYNC_UNROLL
        for (unsigned i = 0; i < width; ++i) {
          if (column + i < rows.width) sums[i] += load<double>(part + i);
        }
        entry += SortedRows::chunk;
      } else {
        rows.add<From>(sums, entry++, column);
      }
    }

    Array<To, width> result;
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < width; ++i) result[i] = scaled<To>(sums[i], scale);
    store_some(static_cast<To*>(to) + (row * rows.width) + column, rows.width - column, result);
  }
};

}  // namespace gradsync::detail::gpu
