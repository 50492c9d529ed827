#pragma once

#include <cstdint>
#include <vector>

#include "gradsync/detail/comm/phase_marker.hpp"
#include "gradsync/detail/comm/step_record.hpp"
#include "gradsync/detail/plan/forecast.hpp"
#include "gradsync/detail/plan/order_drift.hpp"
#include "gradsync/detail/reducer/schedule.hpp"

namespace gradsync::detail {

/// Makes a new bucket plan when parameters are frozen or unfrozen, or when gradients arrive in
/// another order than was planned. Each rank puts its wishes into the step record, and all act on
/// the combined one.
class Replanner {
 public:
  Replanner(Model& model, Channel& channel, Schedule& schedule, Forecast& forecast, Trace* trace)
      : model_(model), channel_(channel), schedule_(schedule), forecast_(forecast), trace_(trace) {
    for (const Parameter& one : model.parameters()) wants_frozen_.push_back(one.frozen);
    drift_.planned(model, schedule.order());
  }

  [[nodiscard]] bool wants_frozen(ParamId id) const noexcept { return wants_frozen_[id]; }
  void want_frozen(ParamId id, bool frozen) noexcept { wants_frozen_[id] = frozen; }
  [[nodiscard]] OrderDrift& drift() noexcept { return drift_; }

  /// Lets the forecast learn from this step. Rank 0 asks for a new plan if its order has drifted.
  void learn_order(StepRecord& mine) {
    const auto arrivals = forecast_.learn();
    if (channel_.rank() == 0 && schedule_.follows_arrivals()) {
      mine.flags().set(StepRecord::new_order, drift_.observe(model_, arrivals));
    }
  }

  /// Collective. Returns whether the plan has changed.
  bool apply(StepRecord& record, std::uint64_t step) {
    const Bits unfrozen = record[StepRecord::unfrozen];
    const Bits used = record[StepRecord::used];
    bool changed = record.flags()[StepRecord::new_order];
    bool froze = false;
    const bool fixed = schedule_.wire().traits().fixed_buckets;
    for (ParamId id = 0; id < model_.size(); ++id) {
      const bool frozen = !unfrozen[id] && !used[id];
      if (frozen == model_[id].frozen || (frozen && fixed)) continue;
      model_.set_frozen(id, frozen);
      if (const Storage& gradients = schedule_.gradients(); !frozen && gradients.has(id)) {
        // It kept its memory while it was frozen, and the repair is going to add to that.
        channel_.device().transfer(zeroing(gradients.view(id)), channel_.stream());
      }
      changed = true;
      froze = froze || frozen;
    }
    if (!changed) return false;
    const PhaseMarker marker(channel_, trace_, {"a new plan", step});
    if (record.flags()[StepRecord::new_order]) schedule_.adopt_order(forecast_.order());
    replan(froze && !record.flags()[StepRecord::fixed_addresses]);
    return true;
  }

  /// Collective. See `Schedule::replan`.
  void replan(bool compact) {
    schedule_.replan(compact);
    drift_.planned(model_, schedule_.order());
  }

 private:
  Model& model_;
  Channel& channel_;
  Schedule& schedule_;
  Forecast& forecast_;
  Trace* trace_;
  OrderDrift drift_;
  std::vector<bool> wants_frozen_;
};

}  // namespace gradsync::detail
