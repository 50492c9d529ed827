#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/detail/util/bits.hpp"

namespace gradsync::detail {

/// The union of the ranks' rows of one table, as words that an OR combines: a list in which each
/// rank has positions of its own, or a bitmap of the table if that is shorter.
class RowSet {
 public:
  /// `counts` has the number of rows of each rank.
  RowSet(std::size_t table_rows, std::span<const std::uint64_t> counts, int rank) noexcept {
    for (std::size_t r = 0; r < counts.size(); ++r) {
      if (static_cast<int>(r) == rank) next_ = words_;
      words_ += counts[r];
    }
    bitmap_ = Bits::words_for(table_rows) <= words_;
    if (bitmap_) words_ = Bits::words_for(table_rows);
  }

  [[nodiscard]] std::size_t words() const noexcept { return words_; }

  /// Puts the next of this rank's rows into `words`, which began as zeros.
  void put(std::span<std::uint64_t> words, std::int64_t row) noexcept {
    if (bitmap_) {
      Bits(words).set(static_cast<std::size_t>(row));
    } else {
      words[next_++] = static_cast<std::uint64_t>(row);
    }
  }

  /// The rows in combined `words`, ascending and each once.
  void list(std::span<std::uint64_t> words, std::vector<std::int64_t>& rows) const {
    if (bitmap_) {
      Bits(words).list(rows);
    } else {
      std::sort(words.begin(), words.end());
      rows.assign(words.begin(), std::unique(words.begin(), words.end()));
    }
  }

 private:
  std::size_t words_ = 0;
  std::size_t next_ = 0;
  bool bitmap_ = false;
};

}  // namespace gradsync::detail
