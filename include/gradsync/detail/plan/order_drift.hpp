#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "gradsync/detail/plan/model.hpp"

namespace gradsync::detail {

/// Decides when the order of arrival has moved far enough from the planned one to plan again.
class OrderDrift {
 public:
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
    const std::size_t tolerance = guessed_ ? 0 : total_ / 16;
    std::size_t furthest = 0;
    bool drifted = false;
    for (const ParamId id : arrivals) {
      drifted = drifted || furthest >= start_[id] + model.gradient_bytes(id) + tolerance;
      furthest = std::max(furthest, start_[id]);
    }
    if (guessed_) {
      guessed_ = false;
      return drifted;
    }
    streak_ = drifted ? streak_ + 1 : 0;
    if (streak_ < patience_) return false;
    streak_ = 0;
    patience_ = std::min(2 * patience_, 1024);  // an order that never settles is chased ever less
    return true;
  }

 private:
  std::vector<std::size_t> start_;  ///< The bytes planned before each parameter.
  std::size_t total_ = 0;
  int streak_ = 0;
  int patience_ = 3;
  bool guessed_ = true;
};

}  // namespace gradsync::detail
