#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace gradsync::detail {

/// Numbers different row ids from 0, in the order in which they first come. It is a hash table
/// that allocates only in `reserve`.
class RowIndex {
 public:
  static constexpr std::uint32_t absent = ~std::uint32_t{0};

  /// The row that has each number.
  [[nodiscard]] std::span<const std::int64_t> rows() const noexcept { return rows_; }

  /// Makes room for `count` rows in all.
  void reserve(std::size_t count) {
    rows_.reserve(count);
    if (2 * count <= cells_.size()) return;
    cells_ = std::vector<std::uint32_t>(std::bit_ceil(2 * count), absent);
    for (std::uint32_t number = 0; number < rows_.size(); ++number) {
      cells_[cell_of(rows_[number])] = number;
    }
  }

  /// The row's number. There must be room for a new one.
  std::uint32_t insert(std::int64_t row) {
    std::uint32_t& number = cells_[cell_of(row)];
    if (number == absent) {
      number = static_cast<std::uint32_t>(rows_.size());
      rows_.push_back(row);
    }
    return number;
  }

  /// The row's number, or `absent`.
  [[nodiscard]] std::uint32_t find(std::int64_t row) const noexcept {
    return rows_.empty() ? absent : cells_[cell_of(row)];
  }

  void clear() noexcept {
    if (!rows_.empty()) std::fill(cells_.begin(), cells_.end(), absent);
    rows_.clear();
  }

 private:
  /// The cell that has the row, or the empty one that would take it.
  [[nodiscard]] std::size_t cell_of(std::int64_t row) const noexcept {
    const std::uint64_t hash = static_cast<std::uint64_t>(row) * 0x9e3779b97f4a7c15U;
    std::size_t cell = hash >> (64 - std::countr_zero(cells_.size()));
    while (cells_[cell] != absent && rows_[cells_[cell]] != row) {
      cell = (cell + 1) & (cells_.size() - 1);
    }
    return cell;
  }

  std::vector<std::int64_t> rows_;
  std::vector<std::uint32_t> cells_;
};

}  // namespace gradsync::detail
