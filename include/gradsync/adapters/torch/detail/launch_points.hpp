#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "gradsync/channel.hpp"
#include "gradsync/core/plan.hpp"
#include "gradsync/detail/util/compared_values.hpp"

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

  [[nodiscard]] bool counts_others() const noexcept { return (value_ & lower_half) != 0; }
  [[nodiscard]] std::uint32_t value() const noexcept { return value_; }
  friend auto operator<=>(Point, Point) = default;

 private:
  static constexpr std::uint32_t lower_half = (1U << (bits / 2)) - 1;

  std::uint32_t value_ = 0;
};

/// The point at which each bucket leaves, the same on every rank: the latest at which any rank
/// usually gets one of its gradients.
class LaunchPoints {
 public:
  explicit LaunchPoints(std::size_t parameters) : arrivals_(parameters), floors_(parameters) {}

  /// Whether some rank has seen a pass. Until then every bucket waits for the end.
  [[nodiscard]] bool known() const noexcept { return !agreed_.empty(); }
  [[nodiscard]] Point operator[](std::size_t bucket) const noexcept {
    return known() ? agreed_[bucket] : Point::end();
  }
  /// Whether a bucket waits longer because the ranks count different collectives before it.
  [[nodiscard]] bool uneven() const noexcept { return uneven_; }

  void note_arrival(ParamId id, Point now) noexcept {
    if (!std::exchange(in_pass_, true)) std::ranges::fill(arrivals_, Point());
    arrivals_[id] = std::max(arrivals_[id], now);
  }

  /// From now on the parameter's bucket waits at least as long as it should have in this pass.
  void never_earlier(ParamId id) noexcept { floors_[id] = arrivals_[id]; }

  /// Returns whether this rank now wants other points than it did in the last agreement.
  bool end_pass(const Plan& plan) {
    if (std::exchange(in_pass_, false)) record_pass(plan, passes_++ == 0);
    return wishes_ != sent_;
  }

  /// For a new plan, only the last pass is known.
  void replan(const Plan& plan) {
    if (passes_ > 0) record_pass(plan, true);
  }

  /// Collective.
  void agree(Channel& channel, const Plan& plan) {
    wishes_.resize(plan.size(), no_wish);
    sent_ = wishes_;
    std::vector<std::uint64_t> words(ComparedValues::words_for(plan.size()));
    const ComparedValues compared(words);
    for (std::size_t b = 0; passes_ > 0 && b < plan.size(); ++b) compared.put(b, wishes_[b]);
    channel.combine_bits(words);
    agreed_.clear();
    uneven_ = false;
    for (const std::uint32_t wish : maximum(channel, wishes_)) {
      if (wish == no_wish) break;
      Point point(wish - 1);
      // A count of a subgroup's collectives is one point of the program only if all ranks have it
      // there. Otherwise two of them could launch the bucket on different sides of one of those.
      if (point.counts_others() && compared.differ(agreed_.size()) && point < Point::end()) {
        point = point.before(true);
        uneven_ = true;
      }
      agreed_.push_back(agreed_.empty() ? point : std::max(point, agreed_.back()));
    }
  }

 private:
  static constexpr std::uint32_t no_wish = 0;
  /// A bucket's wish is the second latest of its points in this many passes. So a rare collective
  /// costs repairs in its own step, and does not hold the buckets back in all the others.
  using History = std::array<Point, 8>;

  void record_pass(const Plan& plan, bool first) {
    histories_.resize(plan.size());
    wishes_.resize(plan.size());
    Point point;  // buckets leave in order
    Point floor;
    for (std::size_t b = 0; b < plan.size(); ++b) {
      for (const Piece& piece : plan[b]) {
        point = std::max(point, arrivals_[piece.id]);
        floor = std::max(floor, floors_[piece.id]);
      }
      History& history = histories_[b];
      if (first) history.fill(point);
      history.at(passes_ % history.size()) = point;
      History latest = history;
      std::ranges::sort(latest, std::greater());
      wishes_[b] = std::max(latest[1], floor).value() + 1;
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

  std::vector<Point> arrivals_;  ///< By parameter, in the last pass.
  std::vector<Point> floors_;    ///< By parameter.
  std::vector<History> histories_;
  std::vector<std::uint32_t> wishes_;  ///< By bucket: a point plus one, or `no_wish`.
  std::vector<std::uint32_t> sent_;
  std::vector<Point> agreed_;
  std::size_t passes_ = 0;
  bool in_pass_ = false;
  bool uneven_ = false;
};

}  // namespace gradsync::detail::autograd
