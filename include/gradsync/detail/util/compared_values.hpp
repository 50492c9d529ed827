#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace gradsync::detail {

/// Values that the ranks compare with one bitwise OR, in words that someone else owns.
///
/// Each value is stored beside its complement. If two ranks differ in any bit, the OR sets that bit
/// in both words. A rank that gives no value leaves both words zero.
class ComparedValues {
 public:
  static constexpr std::size_t words_for(std::size_t values) noexcept { return 2 * values; }

  explicit ComparedValues(std::span<std::uint64_t> words) noexcept : words_(words) {}

  void put(std::size_t index, std::uint64_t value) const noexcept {
    words_[2 * index] = value;
    words_[(2 * index) + 1] = ~value;
  }

  /// After the OR: whether two ranks gave different values.
  [[nodiscard]] bool differ(std::size_t index) const noexcept {
    return (words_[2 * index] & words_[(2 * index) + 1]) != 0;
  }

  /// The value, if any rank gave one.
  [[nodiscard]] std::optional<std::uint64_t> get(std::size_t index) const noexcept {
    if ((words_[2 * index] | words_[(2 * index) + 1]) == 0) return std::nullopt;
    return words_[2 * index];
  }

 private:
  std::span<std::uint64_t> words_;
};

/// Collective: whether every rank has the same `value`. `combine(words)` ORs over the ranks.
template <class Combine>
bool same_on_all_ranks(std::uint64_t value, Combine combine) {
  std::array<std::uint64_t, ComparedValues::words_for(1)> words{};
  ComparedValues(words).put(0, value);
  combine(std::span<std::uint64_t>(words));
  return !ComparedValues(words).differ(0);
}

}  // namespace gradsync::detail
