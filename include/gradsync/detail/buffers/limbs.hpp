#pragma once

// Backends sum only floating point. An integer travels as two 32-bit limbs in fp64, whose sums are
// exact, in any order, for up to 2^21 ranks.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gradsync/core/dtype.hpp"

namespace gradsync::detail {

/// Calls `visit(T{})` with the C++ type of an integer dtype.
template <class Visit>
decltype(auto) visit_integer(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::u8: return visit(std::uint8_t{});
    case DType::i32: return visit(std::int32_t{});
    default: return visit(std::int64_t{});
  }
}

/// The integer at `data`, in two's complement.
inline std::uint64_t load_integer(const std::byte* data, DType dtype) noexcept {
  return visit_integer(dtype, [&](auto value) {
    std::memcpy(&value, data, sizeof(value));
    return static_cast<std::uint64_t>(value);
  });
}

inline void store_integer(std::byte* data, DType dtype, std::uint64_t bits) noexcept {
  visit_integer(dtype, [&]<class T>(T) {
    const auto value = static_cast<T>(bits);
    std::memcpy(data, &value, sizeof(value));
  });
}

/// One integer, or after an all-reduce, the sum of one from each rank.
struct Limbs {
  /// Makes signed values unsigned and keeps their order.
  static constexpr std::uint64_t bias = std::uint64_t{1} << 63U;

  double high = 0;
  double low = 0;

  static Limbs of(std::uint64_t bits) noexcept {
    return {static_cast<double>((bits + bias) >> 32U), static_cast<double>(bits & 0xffffffffU)};
  }

  /// The sum, modulo 2^64.
  [[nodiscard]] std::uint64_t sum(std::uint64_t ranks) const noexcept {
    return (static_cast<std::uint64_t>(high) << 32U) + static_cast<std::uint64_t>(low) -
           (ranks * bias);
  }

  /// The integer nearest to the mean, by long division.
  [[nodiscard]] std::uint64_t mean(std::uint64_t ranks) const noexcept {
    const auto upper = static_cast<std::uint64_t>(high);
    const std::uint64_t rest = ((upper % ranks) << 32U) + static_cast<std::uint64_t>(low);
    return ((upper / ranks) << 32U) + ((rest + (ranks / 2)) / ranks) - bias;
  }
};

}  // namespace gradsync::detail
