#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradsync/core/view.hpp"
#include "gradsync/detail/sparse/row_set.hpp"

namespace gradsync::detail {

/// One table's contributions in a step: rows of values on the device, and their ids on the host.
/// It grows with the number of different rows, however often each comes. The stream of each call
/// must be ordered after the work of the call before.
class RowLog {
 public:
  RowLog() = default;
  RowLog(const RowLog&) = delete;
  RowLog& operator=(const RowLog&) = delete;
  virtual ~RowLog() = default;

  virtual void clear() noexcept = 0;

  /// If memory cannot be had, it throws and keeps what it held.
  virtual void append(std::span<const std::int64_t> rows, ConstView values, Stream stream) = 0;

  /// Returns the number of different rows. The two calls below need it after the last `append`.
  virtual std::size_t count_rows(Stream stream) = 0;

  /// Puts each different row into `set`.
  virtual void put_rows(RowSet& set, std::span<std::uint64_t> words) const = 0;

  /// Fills `matrix`, which has `rows` (ascending, and with all of ours among them), with `scale`
  /// times our sums and with zeros.
  virtual void spread(View matrix, std::span<const std::int64_t> rows, double scale,
                      Stream stream) = 0;
};

}  // namespace gradsync::detail
