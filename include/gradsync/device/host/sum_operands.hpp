#pragma once

#include <cstddef>
#include <span>

#include "gradsync/core/block_kernels.hpp"

namespace gradsync::detail {

/// The operands of a sum: arrays of `count` elements, either listed or `stride` bytes apart.
struct SumOperands {
  std::span<void* const> targets;
  const void* const* sources = nullptr;
  std::size_t source_count = 0;
  std::size_t stride = 0;  ///< If not 0, source `k` is that many bytes times `k` past the first.
  Rounding rounding = Rounding::none;
  /// Only with two fp32 sources and two targets: the second target gets these values, not the sum.
  const void* refill = nullptr;

  [[nodiscard, gnu::always_inline]] const void* source(std::size_t k) const noexcept {
    return stride == 0 ? sources[k] : static_cast<const std::byte*>(sources[0]) + (k * stride);
  }
};

}  // namespace gradsync::detail
