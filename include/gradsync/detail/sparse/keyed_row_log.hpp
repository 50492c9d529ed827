#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/core/device.hpp"
#include "gradsync/detail/sparse/row_index.hpp"
#include "gradsync/detail/sparse/row_log.hpp"

namespace gradsync::detail {

/// Collects a table's sparse gradient rows on a device that has `RowSums`. Values are appended on
/// the device, and the host only notes each entry's row. One call of `sum` then adds up the entries
/// of each row and writes them to the matrix that is sent.
///
/// Destroy `sums` before this log: its destructor waits for the kernels that read our memory.
class KeyedRowLog final : public RowLog {
 public:
  // Entries are kept in at least fp32, since a full log is summed, and so rounded, in mid-step.
  KeyedRowLog(Device& device, RowSums& sums, std::size_t width, DType dtype)
      : device_(device),
        sums_(sums),
        width_(width),
        dtype_(dtype == DType::f64 ? dtype : DType::f32) {}

  void clear() noexcept override {
    keys_.clear();
    index_.clear();
  }

  void append(std::span<const std::int64_t> rows, ConstView values, Stream stream) override {
    if (rows.empty()) return;
    if (keys_.size() + rows.size() > capacity_) make_room(rows.size(), stream);
    device_.transfer({rows_of(memory_, keys_.size(), rows.size()), values}, stream);
    for (const std::int64_t row : rows) keys_.push_back(index_.insert(row));
  }

  std::size_t count_rows(Stream /*stream*/) override { return index_.rows().size(); }

  void put_rows(RowSet& set, std::span<std::uint64_t> words) const override {
    for (const std::int64_t row : index_.rows()) set.put(words, row);
  }

  void spread(View matrix, std::span<const std::int64_t> rows, double scale,
              Stream stream) override {
    require_countable(rows.size());
    positions_.resize(index_.rows().size());
    for (std::uint32_t position = 0; position < rows.size(); ++position) {
      const std::uint32_t key = index_.find(rows[position]);
      if (key != RowIndex::absent) positions_[key] = position;
    }
    targets_.clear();
    for (const std::uint32_t key : keys_) targets_.push_back(positions_[key]);
    sums_.sum(matrix, rows_of(memory_, 0, keys_.size()), targets_, width_, scale, stream);
  }

 private:
  static constexpr std::size_t least_capacity = 64;

  static void require_countable(std::size_t rows) {
    if (rows <= RowSums::most_rows) return;
    throw ResourceError(cat("a sparse gradient needs room for ", rows, " rows, and the most is ",
                            RowSums::most_rows, "."));
  }

  [[nodiscard]] View rows_of(const Buffer& memory, std::size_t first, std::size_t count) const {
    return View(memory.get(), 0, dtype_, device_.memory()).slice(first * width_, count * width_);
  }

  [[nodiscard]] Buffer allocate(std::size_t rows, Stream stream) {
    return device_.allocate_async(rows * width_ * size_of(dtype_), stream);
  }

  /// Leaves one entry for each row, in `to`.
  void fold_into(const Buffer& to, Stream stream) {
    const std::size_t different = index_.rows().size();
    sums_.sum(rows_of(to, 0, different), rows_of(memory_, 0, keys_.size()), keys_, width_, 1,
              stream);
    keys_.resize(different);
    std::iota(keys_.begin(), keys_.end(), 0U);
  }

  void make_room(std::size_t more, Stream stream) {
    // Unless folding frees half of the log, it would soon have to be folded again.
    const std::size_t wanted = (2 * index_.rows().size()) + more;
    if (wanted <= capacity_) {
      if (!spare_) spare_ = allocate(capacity_, stream);
      fold_into(spare_, stream);
      memory_.swap(spare_);
      return;
    }
    const std::size_t capacity = std::max(wanted + (wanted / 4), +least_capacity);
    require_countable(capacity);
    index_.reserve(capacity);
    for (auto* list : {&keys_, &positions_, &targets_}) list->reserve(capacity);
    sums_.reserve(capacity, width_, stream);
    Buffer larger = allocate(capacity, stream);
    fold_into(larger, stream);
    std::array<Owner, 2> old{std::exchange(memory_, std::move(larger)), std::exchange(spare_, {})};
    capacity_ = capacity;
    if (old[0]) device_.hold(old, stream);
  }

  Device& device_;
  RowSums& sums_;
  std::size_t width_;
  DType dtype_;
  std::size_t capacity_ = 0;  ///< In rows.
  Buffer memory_;
  Buffer spare_;  ///< What a full log is folded into, if that has been needed.
  RowIndex index_;
  std::vector<std::uint32_t> keys_;       ///< For each entry, its row's number in `index_`.
  std::vector<std::uint32_t> positions_;  ///< For each such number, the row of the matrix.
  std::vector<std::uint32_t> targets_;    ///< For each entry, the row of the matrix.
};

}  // namespace gradsync::detail
