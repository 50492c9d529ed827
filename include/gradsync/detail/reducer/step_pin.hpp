#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "gradsync/detail/comm/step_record.hpp"
#include "gradsync/detail/plan/model.hpp"

namespace gradsync::detail {

/// While a step is captured in a CUDA graph, the reducer is pinned: its plan stays, and each step
/// must repeat the last one before the capture, with the same parameters and ranks.
class StepPin {
 public:
  StepPin(const Model& model, StepRecord blank) : model_(model), expected_(std::move(blank)) {}

  [[nodiscard]] bool active() const noexcept { return holders_ > 0; }
  void acquire() noexcept { ++holders_; }
  void release() noexcept { --holders_; }

  /// Takes the combined record of each step that has ended.
  void remember(const StepRecord& record) {
    if (!active()) expected_ = record;
  }

  /// How a step differs from the one that it must repeat, if it does.
  std::optional<UsageError> departure(StepRecord& record, std::uint64_t step) {
    if (!active()) return std::nullopt;
    const char* advice = " A captured step must repeat the step before it.";
    for (ParamId id = 0; id < model_.size(); ++id) {
      const bool used = record[StepRecord::used][id];
      if (used == expected_[StepRecord::used][id] && !record[StepRecord::late][id]) continue;
      return UsageError(
          cat("step ", step, ": ", quote(model_[id].name),
              used ? " got a gradient that it did not get before." : " got no gradient.", advice),
          {step, {}, {model_[id].name}});
    }
    if (record[StepRecord::weighted].count() != expected_[StepRecord::weighted].count() ||
        record[StepRecord::abandoned].count() > 0) {
      return UsageError(cat("step ", step, ": other ranks took part than before.", advice), {step});
    }
    return std::nullopt;
  }

 private:
  const Model& model_;
  StepRecord expected_;
  int holders_ = 0;
};

}  // namespace gradsync::detail
