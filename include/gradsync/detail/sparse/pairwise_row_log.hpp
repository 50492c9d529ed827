#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/core/device.hpp"
#include "gradsync/detail/sparse/row_log.hpp"

namespace gradsync::detail {

/// The log for the host, and for any device with no `RowSums`. It sorts the ids on the host, and
/// needs only `transfer`.
class PairwiseRowLog final : public RowLog {
 public:
  PairwiseRowLog(Device& device, std::size_t width, DType dtype)
      : device_(&device), width_(width), dtype_(dtype) {}

  void clear() noexcept override { entries_.clear(); }

  void append(std::span<const std::int64_t> rows, ConstView values, Stream stream) override {
    if (rows.empty()) return;
    if (entries_.size() + rows.size() > capacity_) make_room(rows.size(), stream);
    device_->transfer({at(entries_.size(), rows.size()), values}, stream);
    for (const std::int64_t row : rows) entries_.push_back({row, entries_.size()});
  }

  std::size_t count_rows(Stream stream) override {
    fold(stream);
    return entries_.size();
  }

  void put_rows(RowSet& set, std::span<std::uint64_t> words) const override {
    for (const Entry& entry : entries_) set.put(words, entry.row);
  }

  void spread(View matrix, std::span<const std::int64_t> rows, double scale,
              Stream stream) override {
    transfers_.clear();
    std::size_t next = 0;
    const auto zero_up_to = [&](std::size_t end) {
      if (end == next) return;
      transfers_.push_back(zeroing(matrix.slice(next * width_, (end - next) * width_)));
    };
    for (const Entry& entry : entries_) {
      std::size_t position = next;
      while (rows[position] != entry.row) ++position;
      zero_up_to(position);
      transfers_.push_back({matrix.slice(position * width_, width_), at(entry.position), scale});
      next = position + 1;
    }
    zero_up_to(rows.size());
    (void)run(stream);
  }

 private:
  struct Entry {
    std::int64_t row;
    std::size_t position;  ///< The positions of `n` entries are 0 to `n - 1`.
  };

  /// Adds up the entries of each row. One launch may not write a row twice, so they are added in
  /// pairs: a row that came n times takes log n launches, and its rounding errors grow no faster.
  void fold(Stream stream) {
    std::sort(entries_.begin(), entries_.end(), [](const Entry& a, const Entry& b) {
      return a.row != b.row ? a.row < b.row : a.position < b.position;
    });
    do {
      transfers_.clear();
      std::size_t kept = 0;
      for (std::size_t i = 0; i < entries_.size(); ++i) {
        const Entry entry = entries_[kept++] = entries_[i];
        if (i + 1 < entries_.size() && entries_[i + 1].row == entry.row) {
          transfers_.push_back({at(entry.position), at(entries_[++i].position), 1, true});
        }
      }
      entries_.resize(kept);
    } while (run(stream));
    close_gaps(stream);
  }

  [[nodiscard]] View at(std::size_t position, std::size_t rows = 1) const noexcept {
    return View(memory_.get(), 0, dtype_, device_->memory())
        .slice(position * width_, rows * width_);
  }

  bool run(Stream stream) {
    if (!transfers_.empty()) device_->transfer(transfers_, stream);
    return !transfers_.empty();
  }

  /// Moves the entries that lie past the end into the positions that folding has freed.
  void close_gaps(Stream stream) {
    taken_.assign(entries_.size(), 0);
    for (const Entry& entry : entries_) {
      if (entry.position < entries_.size()) taken_[entry.position] = 1;
    }
    transfers_.clear();
    std::size_t gap = 0;
    for (Entry& entry : entries_) {
      if (entry.position < entries_.size()) continue;
      while (taken_[gap] != 0) ++gap;
      transfers_.push_back({at(gap), at(entry.position)});
      entry.position = gap++;
    }
    (void)run(stream);
  }

  void make_room(std::size_t more, Stream stream) {
    fold(stream);
    // Unless folding has freed half of the log, it would soon have to be folded again.
    const std::size_t wanted = (2 * entries_.size()) + more;
    if (wanted <= capacity_) return;
    const std::size_t capacity = wanted + (wanted / 4);
    entries_.reserve(capacity);
    taken_.reserve(capacity);
    transfers_.reserve((2 * capacity) + 1);
    Buffer larger = device_->allocate(capacity * width_ * size_of(dtype_));
    if (!entries_.empty()) {
      const View held = at(0, entries_.size());
      device_->transfer({{larger.get(), held.count, dtype_, held.memory}, held}, stream);
    }
    memory_ = std::move(larger);
    capacity_ = capacity;
  }

  Device* device_;
  std::size_t width_;
  DType dtype_;
  std::size_t capacity_ = 0;  ///< In rows.
  Buffer memory_;
  std::vector<Entry> entries_;  ///< After `fold`, they ascend by row and no row is there twice.
  std::vector<std::uint8_t> taken_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradsync::detail
