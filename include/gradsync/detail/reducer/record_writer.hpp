#pragma once

#include "gradsync/detail/reducer/local_gradients.hpp"
#include "gradsync/detail/reducer/replanner.hpp"
#include "gradsync/detail/reducer/step_pin.hpp"

namespace gradsync::detail {

/// Puts this rank's plan, and what has happened to each parameter, into its step record.
class RecordWriter {
 public:
  RecordWriter(const Model& model, const Schedule& schedule, const LocalGradients& local,
               Forecast& forecast, Replanner& replanner, const StepPin& pin)
      : model_(model),
        schedule_(schedule),
        local_(local),
        forecast_(forecast),
        replanner_(replanner),
        pin_(pin) {}

  /// A rank that does not contribute reports no gradients. It also ends the forecast's step.
  void write(StepRecord& mine, bool contributes) {
    mine.values().put(StepRecord::plan, schedule_.hash() + (pin_.active() ? 1 : 0));
    mine.flags().set(StepRecord::fixed_addresses, local_.addresses_promised());
    const Bits used = mine[StepRecord::used];
    const Bits missing = mine[StepRecord::missing];
    const Bits late = mine[StepRecord::late];
    const Bits unfrozen = mine[StepRecord::unfrozen];
    for (ParamId id = 0; id < model_.size(); ++id) {
      const bool wants_frozen = replanner_.wants_frozen(id);
      unfrozen.set(id, !wants_frozen);
      if (!contributes) continue;
      const LocalGradients::State& gradient = local_[id];
      const bool live = !model_[id].frozen;
      const bool is_late = gradient.stage == LocalGradients::Stage::late;
      const bool here =
          gradient.filled() || is_late || (gradient.stable() && live && !forecast_.skipped(id));
      used.set(id, here);
      missing.set(id, live && !wants_frozen && !here);
      late.set(id, is_late);
    }
    if (contributes && !pin_.active()) replanner_.learn_order(mine);
    forecast_.end_step();
  }

 private:
  const Model& model_;
  const Schedule& schedule_;
  const LocalGradients& local_;
  Forecast& forecast_;
  Replanner& replanner_;
  const StepPin& pin_;
};

}  // namespace gradsync::detail
