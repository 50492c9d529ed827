#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

namespace gradsync::detail {

/// A set of small numbers, in words that someone else owns.
class Bits {
 public:
  static constexpr std::size_t words_for(std::size_t bits) noexcept { return (bits + 63) / 64; }

  explicit Bits(std::span<std::uint64_t> words) noexcept : words_(words) {}

  void set(std::size_t index, bool on = true) const noexcept {
    words_[index / 64] |= static_cast<std::uint64_t>(on) << (index % 64);
  }

  [[nodiscard]] bool operator[](std::size_t index) const noexcept {
    return ((words_[index / 64] >> (index % 64)) & 1U) != 0;
  }

  [[nodiscard]] std::size_t count() const noexcept {
    std::size_t total = 0;
    for (const std::uint64_t word : words_) total += static_cast<std::size_t>(std::popcount(word));
    return total;
  }

  /// Replaces the contents of a container with the members, in ascending order.
  template <class Container>
  void list(Container& members) const {
    members.clear();
    for (std::size_t w = 0; w < words_.size(); ++w) {
      for (std::uint64_t word = words_[w]; word != 0; word &= word - 1) {
        const std::size_t index = (w * 64) + static_cast<std::size_t>(std::countr_zero(word));
        members.push_back(static_cast<typename Container::value_type>(index));
      }
    }
  }

 private:
  std::span<std::uint64_t> words_;
};

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) noexcept {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace gradsync::detail
