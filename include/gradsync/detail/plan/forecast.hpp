#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/core/parameter.hpp"
#include "gradsync/detail/util/sort.hpp"

namespace gradsync::detail {

/// One rank's guess of how often each parameter arrives in a step, and in which order. It decides
/// only when buckets leave. Every call but `end_step` takes constant time.
class Forecast {
 public:
  /// Steps for which a parameter's highest count stays its forecast. Waiting too long is cheaper
  /// than a repair, so the forecast rises at once and falls slowly.
  static constexpr std::uint8_t memory = 8;
  /// How many of its usual followers must have come before a parameter is presumed skipped. More
  /// than one, so that a single early arrival does not write off the whole model.
  static constexpr std::size_t witnesses = 3;
  /// Steps for which a parameter that was wrongly presumed skipped is waited for.
  static constexpr std::uint8_t distrust = 16;

  explicit Forecast(std::size_t parameters) : entries_(parameters), order_(parameters) {
    arrived_.reserve(parameters);
    for (std::size_t position = 0; position < parameters; ++position) {
      order_[position] = parameters - 1 - position;
      entries_[order_[position]].position = static_cast<std::uint32_t>(position);
    }
  }

  void hint(ParamId id, std::uint32_t arrivals) noexcept {
    entries_[id].hinted = true;
    entries_[id].hint = arrivals;
  }

  void arrive(ParamId id, bool late) noexcept {
    Entry& entry = entries_[id];
    if (entry.count++ == 0) arrived_.push_back(id);
    entry.stamp = ++clock_;
    if (late && entry.count <= entry.expected) entry.distrusted = distrust;
    if (entry.count != entry.expected) return;
    std::uint32_t position = entry.position;
    for (std::uint32_t& furthest : furthest_) {
      if (position > furthest) std::swap(position, furthest);
    }
  }

  /// Whether to stop waiting for this parameter.
  [[nodiscard]] bool ready(ParamId id) const noexcept {
    const Entry& entry = entries_[id];
    if (entry.hinted) return entry.count >= entry.hint;
    if (!informed_) return false;
    return entry.count >= entry.expected ||
           (entry.distrusted == 0 && furthest_.back() > entry.position);
  }

  /// Whether the caller said that this parameter gets nothing in this step.
  [[nodiscard]] bool skipped(ParamId id) const noexcept {
    return entries_[id].hinted && entries_[id].hint == 0;
  }

  /// Learns from this step, unless it was empty. Returns its parameters by their last arrival.
  std::span<const ParamId> learn() noexcept {
    if (arrived_.empty()) return {};
    informed_ = true;
    sort_indices(arrived_,
                 [&](ParamId a, ParamId b) { return entries_[a].stamp < entries_[b].stamp; });
    // Those that came take the positions that they held between them, so the others keep theirs.
    std::size_t next = 0;
    for (std::size_t position = 0; position < order_.size(); ++position) {
      if (entries_[order_[position]].count == 0) continue;
      order_[position] = arrived_[next++];
      entries_[order_[position]].position = static_cast<std::uint32_t>(position);
    }
    for (Entry& entry : entries_) {
      if (entry.distrusted > 0) --entry.distrusted;
      entry.recent = std::max(entry.recent, entry.count);
      if (entry.count >= entry.expected || ++entry.age == memory) {
        entry.expected = std::exchange(entry.recent, 0);
        entry.age = 0;
      }
    }
    return arrived_;
  }

  /// Forgets this step's arrivals and hints.
  void end_step() noexcept {
    for (Entry& entry : entries_) {
      entry.count = 0;
      entry.hinted = false;
    }
    arrived_.clear();
    furthest_.fill(0);
    clock_ = 0;
  }

  /// Every parameter, in the order in which it last arrives.
  [[nodiscard]] std::span<const ParamId> order() const noexcept { return order_; }

  /// What past steps have taught it about one parameter.
  struct Learnt {
    std::uint32_t expected = 0;
    std::uint32_t recent = 0;  ///< The highest count since `expected` was last reached.
    std::uint32_t position = 0;
    std::uint8_t age = 0;
    std::uint8_t distrusted = 0;
  };
  [[nodiscard]] Learnt learnt(ParamId id) const noexcept { return entries_[id]; }
  [[nodiscard]] bool informed() const noexcept { return informed_; }

  /// Between steps: goes on from another forecast. The positions are a permutation.
  void resume(std::span<const Learnt> learnt, bool informed) noexcept {
    for (ParamId id = 0; id < entries_.size(); ++id) {
      static_cast<Learnt&>(entries_[id]) = learnt[id];
      order_[learnt[id].position] = id;
    }
    informed_ = informed;
  }

 private:
  struct Entry : Learnt {
    bool hinted = false;
    std::uint32_t count = 0;
    std::uint32_t hint = 0;
    std::uint64_t stamp = 0;
  };

  std::vector<Entry> entries_;
  std::vector<ParamId> order_;
  std::vector<ParamId> arrived_;
  std::array<std::uint32_t, witnesses>
      furthest_{};  ///< Positions of complete parameters, descending.
  std::uint64_t clock_ = 0;
  bool informed_ = false;
};

}  // namespace gradsync::detail
