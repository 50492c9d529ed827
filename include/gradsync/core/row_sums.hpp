#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gradsync/core/view.hpp"

namespace gradsync {

/// A device's kernels that add up rows by key. The stream of each call must be ordered after the
/// work of the call before. Destroying it waits for the device.
class RowSums {
 public:
  /// The most rows on either side of `sum`.
  static constexpr std::size_t most_rows = 0x7fffffff;

  RowSums() = default;
  RowSums(const RowSums&) = delete;
  RowSums& operator=(const RowSums&) = delete;
  virtual ~RowSums() = default;

  /// Takes the device memory that `sum` needs for up to `count` keys. Throws `ResourceError`.
  virtual void reserve(std::size_t count, std::size_t width, Stream stream) = 0;

  /// Row `r` of `to` becomes `scale` times the sum of the rows of `from` whose key is `r`, or
  /// zeros. `keys` is host memory, and is read within the call. `from` is fp64 if `to` is, and else
  /// fp32. The sums are in fp64, in an order that depends only on the keys.
  virtual void sum(View to, ConstView from, std::span<const std::uint32_t> keys, std::size_t width,
                   double scale, Stream stream) = 0;
};

}  // namespace gradsync
