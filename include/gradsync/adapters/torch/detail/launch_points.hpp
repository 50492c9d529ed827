#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "gradsync/channel.hpp"
#include "gradsync/core/plan.hpp"

namespace gradsync::detail::autograd {

/// How far a backward pass has come, in collectives that are not the reducer's own.
///
/// The upper half counts the *common* ones, in which all of the reducer's ranks take part. The
/// lower half counts the others since the last of those, such as a tensor-parallel group's. So
/// replicas that run different numbers of the others are at the same point again at each common
/// one.
class Point {
 public:
  static constexpr unsigned bits = 30;

  Point() = default;
  explicit constexpr Point(std::uint32_t value) noexcept : value_(value) {}

  /// After every collective of backward.
  static constexpr Point end() noexcept { return Point((1U << bits) - 2); }

  /// The last point before the next collective.
  [[nodiscard]] Point before(bool common) const noexcept {
    return Point(common ? value_ | lower_half : value_);
  }

  /// The point after it. Both halves stop at their limits.
  [[nodiscard]] Point after(bool common) const noexcept {
    const std::uint32_t last = before(common).value_;
    const std::uint32_t count = common ? (last >> (bits / 2)) + 1 : last & lower_half;
    return Point(count == lower_half ? last : last + 1);
  }

  [[nodiscard]] std::uint32_t value() const noexcept { return value_; }
  friend auto operator<=>(Point, Point) = default;

 private:
  static constexpr std::uint32_t lower_half = (1U << (bits / 2)) - 1;

  std::uint32_t value_ = 0;
};

/// The point at which each bucket leaves, the same on every rank: the latest at which any rank has
/// lately got one of its gradients.
class LaunchPoints {
 public:
  explicit LaunchPoints(std::size_t parameters) : latest_(parameters), older_(parameters) {}

  /// Whether some rank has seen a pass. Until then every bucket waits for the end.
  [[nodiscard]] bool known() const noexcept { return !agreed_.empty(); }
  [[nodiscard]] Point operator[](std::size_t bucket) const noexcept {
    return known() ? agreed_[bucket] : Point::end();
  }

  void note_arrival(ParamId id, Point now) noexcept {
    latest_[id] = std::max(latest_[id], now);
    has_seen_a_pass_ = true;
  }

  /// Returns whether this rank now wants other points than it did in the last agreement.
  bool end_pass(const Plan& plan) {
    list_wishes(plan);
    if (++passes_ % window == 0) {
      older_.swap(latest_);
      std::ranges::fill(latest_, Point());
    }
    return wishes_ != sent_;
  }

  /// Collective.
  void agree(Channel& channel, const Plan& plan) {
    list_wishes(plan);
    sent_ = wishes_;
    agreed_.clear();
    for (const std::uint32_t wish : maximum(channel, wishes_)) {
      if (wish != no_wish) agreed_.emplace_back(wish - 1);
    }
  }

 private:
  /// A point moves later at once, since a gradient that misses its bucket must be repaired. It
  /// moves earlier after one to two of these numbers of passes.
  static constexpr unsigned window = 16;
  static constexpr std::uint32_t no_wish = 0;

  void list_wishes(const Plan& plan) {
    wishes_.clear();
    Point point;  // buckets leave in order
    for (const Bucket& bucket : plan) {
      for (const Piece& piece : bucket)
        point = std::max({point, latest_[piece.id], older_[piece.id]});
      wishes_.push_back(has_seen_a_pass_ ? point.value() + 1 : no_wish);
    }
  }

  /// Each value's maximum over the ranks. The channel can only OR, so this settles six bits a
  /// round, from the top, by setting the bit of a word that has their number.
  static std::vector<std::uint32_t> maximum(Channel& channel,
                                            const std::vector<std::uint32_t>& mine) {
    std::vector<std::uint32_t> top(mine.size());
    std::vector<std::uint64_t> words(mine.size());
    for (unsigned above = Point::bits; above > 0; above -= 6) {
      for (std::size_t i = 0; i < mine.size(); ++i) {
        const bool still_highest = mine[i] >> above == top[i];
        words[i] = still_highest ? std::uint64_t{1} << ((mine[i] >> (above - 6)) % 64) : 0;
      }
      channel.combine_bits(words);
      for (std::size_t i = 0; i < mine.size(); ++i) {
        top[i] = (top[i] * 64) + static_cast<std::uint32_t>(std::bit_width(words[i]) - 1);
      }
    }
    return top;
  }

  std::vector<Point> latest_;  ///< By parameter, in this window.
  std::vector<Point> older_;   ///< In the window before.
  std::vector<std::uint32_t> wishes_;
  std::vector<std::uint32_t> sent_;
  std::vector<Point> agreed_;
  unsigned passes_ = 0;
  bool has_seen_a_pass_ = false;
};

}  // namespace gradsync::detail::autograd
