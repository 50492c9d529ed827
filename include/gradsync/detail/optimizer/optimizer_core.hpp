#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/optimizer/state_access.hpp"
#include "gradsync/detail/optimizer/updater.hpp"
#include "gradsync/detail/util/settings.hpp"

namespace gradsync::detail {

/// Collective: checks a rule, and that all ranks have one of the same form.
inline UpdateRule agreed_rule(UpdateRule rule, ReducerCore& reducer, Stream stream) {
  const auto lock = reducer.state().enter("building an optimizer", Phase::idle);
  if (ChannelControl::defers_failure(reducer.channel())) {
    throw UsageError(
        "a ShardedOptimizer's state would be lost with a rank, so it cannot run on the reducer of "
        "an Elastic. Keep the whole optimizer on each rank.");
  }
  const Model& model = reducer.model();
  reducer.state().label("building the optimizer");
  run_or_throw_on_all(reducer.channel(), [&] {
    if (!rule.update) throw UsageError("the optimizer's rule has no update function.");
    for (const std::string& name : rule.state) {
      if (name != master_name && std::ranges::count(rule.state, name) == 1) continue;
      throw UsageError(cat("the optimizer would have two arrays named ", quote(name), "."));
    }
    model.require_values("an optimizer");
    for (ParamId id = 0; id < model.size(); ++id) {
      if (rule.fused || !has_master(model.dtype(id)) ||
          ShardStates::can_refresh(reducer.channel().device())) {
        continue;
      }
      refuse<UsageError>(model[id],
                         "has 16 bits, so on a device of your own it needs a fused rule.");
    }
  });
  std::vector facts{
      cat(rule.fused ? "a fused" : "an unfused", " update rule", settings_text(rule.settings))};
  for (const std::string& name : rule.state) facts.push_back("optimizer state " + quote(name));
  require_same(reducer.channel(), manifest_of(std::move(facts)));
  reducer.lasting().streams.hand_to(stream);
  return rule;
}

/// Builds the parts of a `ShardedOptimizer` and connects them.
class OptimizerCore {
 public:
  /// Collective.
  OptimizerCore(std::shared_ptr<ReducerCore> reducer, UpdateRule rule, Stream stream)
      : reducer_(std::move(reducer)),
        rule_(agreed_rule(std::move(rule), *reducer_, stream)),
        counts_(reducer_->channel(), reducer_->model().size(), stream) {
    std::vector<ParamId> trained;
    for (ParamId id = 0; id < reducer_->model().size(); ++id) {
      if (!reducer_->model()[id].frozen) trained.push_back(id);
    }
    states_.provide(trained, stream);
  }
  OptimizerCore(const OptimizerCore&) = delete;
  OptimizerCore& operator=(const OptimizerCore&) = delete;

  Updater& updater() noexcept { return updater_; }
  StateAccess& access() noexcept { return access_; }

 private:
  std::shared_ptr<ReducerCore> reducer_;
  UpdateRule rule_;
  StepCounts counts_;
  ShardStates states_{reducer_->model(), reducer_->channel(), rule_.state.size()};
  GatherQueue gathers_{reducer_->model(), reducer_->channel(), reducer_->lasting().streams,
                       reducer_->parameters(), reducer_->options().wait};
  Updater updater_{reducer_->lasting(), rule_, states_, counts_, gathers_};
  StateAccess access_{reducer_->lasting(), rule_.state, states_, counts_};
};

}  // namespace gradsync::detail
