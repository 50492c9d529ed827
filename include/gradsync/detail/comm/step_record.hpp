#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/core/watch.hpp"
#include "gradsync/detail/util/bits.hpp"
#include "gradsync/detail/util/compared_values.hpp"

namespace gradsync::detail {

/// What the ranks tell each other at the end of a step, laid out so that a bitwise OR combines it.
/// It takes 4 bits a parameter and 35 bits a rank.
class StepRecord {
 public:
  /// Values that must agree. A rank may leave any of them out.
  enum Value : std::uint8_t {
    step,
    plan,
    tag,
    loss_scale,
    fingerprint,
    first_note,
    second_note,
    value_count
  };
  enum Flag : std::uint8_t {
    new_order,
    fixed_addresses
  };  ///< The upper 32 bits are the adapter's.
  enum ParameterSet : std::uint8_t { used, missing, late, unfrozen, parameter_set_count };
  enum RankSet : std::uint8_t { weighted, abandoned, joined, rank_set_count };

  /// `extra_words` are for the owner's own use.
  StepRecord(std::size_t parameters, std::size_t ranks, std::size_t extra_words = 0)
      : parameter_words_(Bits::words_for(parameters)),
        rank_words_(Bits::words_for(ranks)),
        ranks_(ranks),
        words_(extra_offset() + extra_words) {}

  void reset() noexcept { std::fill(words_.begin(), words_.end(), 0); }
  [[nodiscard]] std::span<std::uint64_t> words() noexcept { return words_; }
  [[nodiscard]] std::span<std::uint64_t> extra() noexcept {
    return words().subspan(extra_offset());
  }
  /// Indexed by `Value`.
  [[nodiscard]] ComparedValues values() noexcept { return ComparedValues(words_); }

  [[nodiscard]] Bits flags() noexcept { return Bits(words().subspan(header - 1, 1)); }
  void put_adapter_flags(std::uint32_t set) noexcept {
    words_[header - 1] |= std::uint64_t{set} << 32U;
  }
  [[nodiscard]] std::uint32_t adapter_flags() const noexcept {
    return static_cast<std::uint32_t>(words_[header - 1] >> 32U);
  }

  [[nodiscard]] Bits operator[](ParameterSet which) noexcept {
    return Bits(words().subspan(header + (which * parameter_words_), parameter_words_));
  }

  [[nodiscard]] Bits operator[](RankSet which) noexcept {
    return Bits(words().subspan(ranks_offset() + (which * rank_words_), rank_words_));
  }

  /// How long `rank` had been finishing when it wrote its record.
  void put_time(std::size_t rank, Seconds time) noexcept {
    const auto microseconds = static_cast<std::uint64_t>(std::min(time.count() * 1e6, 4e9));
    words_[times_offset() + (rank / 2)] |= microseconds << (32 * (rank % 2));
  }

  /// That time for the rank that came last.
  [[nodiscard]] Seconds shortest_time() const noexcept {
    std::uint64_t shortest = 0xffffffffU;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      const std::uint64_t pair = words_[times_offset() + (rank / 2)];
      shortest = std::min<std::uint64_t>(shortest, (pair >> (32 * (rank % 2))) & 0xffffffffU);
    }
    return Seconds(static_cast<double>(shortest) / 1e6);
  }

 private:
  static constexpr std::size_t header = ComparedValues::words_for(value_count) + 1;

  [[nodiscard]] std::size_t ranks_offset() const noexcept {
    return header + (parameter_set_count * parameter_words_);
  }
  [[nodiscard]] std::size_t times_offset() const noexcept {
    return ranks_offset() + (rank_set_count * rank_words_);
  }
  [[nodiscard]] std::size_t extra_offset() const noexcept {
    return times_offset() + ((ranks_ + 1) / 2);
  }

  std::size_t parameter_words_;
  std::size_t rank_words_;
  std::size_t ranks_;
  std::vector<std::uint64_t> words_;
};

}  // namespace gradsync::detail
