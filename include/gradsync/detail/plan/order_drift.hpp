#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/detail/plan/model.hpp"

namespace gradsync::detail {

/// Decides when the order of arrival has moved far enough from the planned one to plan again.
class OrderDrift {
 public:
  struct History {
    std::uint32_t streak = 0;    ///< Steps in a row that have drifted.
    std::uint32_t patience = 3;  ///< The streak that brings a new plan.
    bool guessed = true;         ///< No step was observed yet.
  };
  [[nodiscard]] History& history() noexcept { return history_; }

  /// Notes the order that the plan was made from.
  void planned(const Model& model, std::span<const ParamId> order) {
    start_.resize(order.size());
    total_ = 0;
    for (const ParamId id : order) {
      start_[id] = total_;
      if (!model[id].frozen) total_ += model.gradient_bytes(id);
    }
  }

  /// Takes one step's arrivals, and says whether to plan again.
  bool observe(const Model& model, std::span<const ParamId> arrivals) noexcept {
    if (arrivals.empty()) return false;
    // The first step replaces a mere guess, so any inversion counts.
    const std::size_t tolerance = history_.guessed ? 0 : total_ / 16;
    std::size_t furthest = 0;
    bool drifted = false;
    for (const ParamId id : arrivals) {
      drifted = drifted || furthest >= start_[id] + model.gradient_bytes(id) + tolerance;
      furthest = std::max(furthest, start_[id]);
    }
    if (history_.guessed) {
      history_.guessed = false;
      return drifted;
    }
    history_.streak = drifted ? history_.streak + 1 : 0;
    if (history_.streak < history_.patience) return false;
    history_.streak = 0;
    // An order that never settles is chased ever less.
    history_.patience = std::min(2 * history_.patience, 1024U);
    return true;
  }

 private:
  std::vector<std::size_t> start_;  ///< The bytes planned before each parameter.
  std::size_t total_ = 0;
  History history_;
};

}  // namespace gradsync::detail
