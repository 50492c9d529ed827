#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "gradsync/core/errors.hpp"
#include "gradsync/core/float16.hpp"
#include "gradsync/core/metric.hpp"

// Numbers on the control channel. Each has a word for each rank, so that an OR gathers them.

namespace gradsync::detail {

/// Throws `UsageError` for a value that is not a `Combine`.
inline std::string_view name_of_combine(Combine how) {
  switch (how) {
    case Combine::sum: return "sum";
    case Combine::mean: return "mean";
    case Combine::min: return "min";
    case Combine::max: return "max";
  }
  throw UsageError(cat(static_cast<int>(how), " is none of sum, mean, min and max."));
}

/// By its bits, so that it also works under -ffast-math.
constexpr bool is_nan_bits(std::uint64_t bits) noexcept {
  return (bits << 1U) > (std::uint64_t{0x7ff} << 53U);
}

/// A number's word. It is never 0, which stands for a rank that gives none.
inline std::uint64_t number_word(double value) noexcept {
  constexpr std::uint64_t quiet_nan = std::uint64_t{0x7ff8} << 48U;
  const auto bits = same_bits<std::uint64_t>(value);
  return ~(is_nan_bits(bits) ? quiet_nan : bits);
}

/// Combines the ranks' words for one number. Empty if no rank gave it.
inline std::optional<double> combine_numbers(std::span<const std::uint64_t> words,
                                             Combine how) noexcept {
  double result = 0;
  std::size_t given = 0;
  for (const std::uint64_t word : words) {
    if (word == 0) continue;
    const auto value = same_bits<double>(~word);
    if (is_nan_bits(~word)) return value;
    const bool first = given++ == 0;
    if (!first && (how == Combine::sum || how == Combine::mean)) {
      result += value;
    } else if (first || (how == Combine::min ? value < result : value > result)) {
      result = value;
    }
  }
  if (given == 0) return std::nullopt;
  return how == Combine::mean ? result / static_cast<double>(given) : result;
}

}  // namespace gradsync::detail
