#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/reducer/saved_state.hpp"

namespace gradsync::detail {

/// One call that saves or restores what a reducer carries from step to step. checkpoint.hpp has
/// the contracts.
class Checkpoint {
 public:
  explicit Checkpoint(ReducerCore::Lasting parts)
      : parts_(parts),
        model_(parts.model),
        channel_(parts.channel),
        memory_(parts.schedule.wire_memory()) {}

  std::vector<std::byte> save(Stream stream) {
    const auto lock = parts_.state.enter("save_state", Phase::idle);
    parts_.state.label("saving the state");
    std::vector<std::byte> bytes;
    parts_.streams.communicate(stream, [&] {
      parts_.finalizer.settle_wire();
      channel_.drain();
      SavedState saved = describe();
      bytes = StateWriter::encode(saved, channel_.device(), channel_.stream());
    });
    return bytes;
  }

  /// What `Restore::replicated` takes, as of `step`. The reducer may have failed in mid-step. Wire
  /// state that is not committed yet is left out, since it may be of a step that does not count.
  std::vector<std::byte> save_replicated(std::uint64_t step) {
    const auto lock = parts_.state.lock();
    channel_.drain();
    SavedState saved = describe();
    saved.step = step;
    for (SavedParameter& one : saved.parameters) {
      one.residual = {};
      if (!one.state_shape.replicated) one.state = {};
    }
    return StateWriter::encode(saved, channel_.device(), channel_.stream());
  }

  /// Collective. With `own`, it also takes what belongs to the rank that saved.
  void restore(std::span<const std::byte> bytes, bool own, Stream stream) {
    const auto lock = parts_.state.enter("restore_state", Phase::idle);
    parts_.state.label("restoring the state");
    SavedState saved;
    run_or_throw_on_all(channel_, [&] {
      if (parts_.pin.active()) {
        throw UsageError("restore_state may change the plan, so destroy the step's graph first.");
      }
      saved = StateReader::decode(bytes);
      check_origin(saved, own);
      saved.parameters = by_id(std::move(saved.parameters));
      check_contents(saved, own);
    });
    require_one_save(saved);
    channel_.fail_if_throws([&] {
      parts_.streams.communicate(stream, [&] {
        parts_.finalizer.settle_wire();
        resume_plan(saved);
        resume_wire(saved, own);
      });
    });
  }

 private:
  [[nodiscard]] bool has_residual(ParamId id, bool frozen) const noexcept {
    return memory_.residuals() && !frozen && model_.count(id) > 0;
  }

  SavedState describe() {
    const wire::Any& wire = parts_.schedule.wire();
    SavedState saved{std::string(wire.traits().name),
                     wire.settings(),
                     channel_.rank(),
                     channel_.size(),
                     parts_.state.step(),
                     same_bits<std::uint64_t>(parts_.state.declared().loss_scale),
                     parts_.replanner.drift().history(),
                     parts_.forecast.informed()};
    for (ParamId id = 0; id < model_.size(); ++id) {
      SavedParameter& one = saved.parameters.emplace_back(
          SavedParameter{.name = model_[id].name,
                         .shape = model_[id].shape,
                         .frozen = model_[id].frozen,
                         .steps_unused = parts_.schedule.steps_unused(id),
                         .state_shape = memory_.states().shape(id),
                         .wants_frozen = parts_.replanner.wants_frozen(id),
                         .forecast = parts_.forecast.learnt(id),
                         .state = memory_.states().current(id).reinterpret(DType::u8)});
      if (has_residual(id, one.frozen)) {
        one.residual = memory_.residuals()->view(id).reinterpret(DType::u8);
      }
    }
    std::uint32_t position = 0;
    for (const ParamId id : parts_.schedule.order()) {
      saved.parameters[id].planned_position = position++;
    }
    return saved;
  }

  void check_origin(const SavedState& saved, bool own) const {
    const wire::Any& wire = parts_.schedule.wire();
    if (saved.wire != wire.traits().name || saved.wire_settings != wire.settings()) {
      throw UsageError(cat("the state was saved with ", wire_text(saved.wire, saved.wire_settings),
                           ", but this reducer has ",
                           wire_text(wire.traits().name, wire.settings()), "."));
    }
    if (own && (saved.rank != channel_.rank() || saved.ranks != channel_.size())) {
      throw UsageError(cat("the state was saved by rank ", saved.rank, " of ", saved.ranks,
                           ", but this is rank ", channel_.rank(), " of ", channel_.size(),
                           ". Give each rank its own, or use Restore::replicated."));
    }
  }

  /// Finds each of the model's parameters by its name.
  [[nodiscard]] std::vector<SavedParameter> by_id(std::vector<SavedParameter> saved) const {
    const auto theirs = sorted_indices(
        saved.size(), [&](std::size_t a, std::size_t b) { return saved[a].name < saved[b].name; });
    const auto ours = sorted_indices(
        model_.size(), [&](ParamId a, ParamId b) { return model_[a].name < model_[b].name; });
    std::vector<SavedParameter> result(model_.size());
    for (std::size_t i = 0; i < ours.size() || i < theirs.size(); ++i) {
      if (i == theirs.size() || (i < ours.size() && model_[ours[i]].name < saved[theirs[i]].name)) {
        refuse<UsageError>(model_[ours[i]], "is not in the saved state.");
      }
      SavedParameter& one = saved[theirs[i]];
      if (i == ours.size() || model_[ours[i]].name != one.name) {
        refuse<UsageError>({one.name, {}}, "is in the saved state, but not in this reducer.");
      }
      result[ours[i]] = std::move(one);
    }
    return result;
  }

  void check_contents(const SavedState& saved, bool own) const {
    Declaration::check_loss_scale(same_bits<double>(saved.loss_scale));
    std::vector<bool> planned(model_.size());
    std::vector<bool> forecast(model_.size());
    const auto take = [](std::vector<bool>& taken, std::size_t position) {
      if (position >= taken.size() || taken[position]) StateReader::damaged();
      taken[position] = true;
    };
    for (ParamId id = 0; id < model_.size(); ++id) {
      const SavedParameter& one = saved.parameters[id];
      if (one.shape != model_[id].shape) {
        refuse<UsageError>(model_[id], "has the shape ", shape_text(model_[id].shape),
                           ", but was saved with ", shape_text(one.shape), ".");
      }
      const StateShape shape = memory_.states().shape(id);
      if (state_text(one.state_shape) != state_text(shape)) {
        refuse<UsageError>(model_[id], "has ", state_text(shape),
                           " in this wire, but was saved with ", state_text(one.state_shape), ".");
      }
      const std::size_t bytes = has_residual(id, one.frozen) ? model_.count(id) * sizeof(float) : 0;
      if (one.residual.count != bytes && (own || one.residual.count != 0)) {
        refuse<UsageError>(model_[id], "was saved with ", one.residual.count,
                           " bytes of residual, which does not suit this wire's error_feedback.");
      }
      if (one.state.count != 0 && one.state.count != shape.count * size_of(shape.dtype)) {
        StateReader::damaged();
      }
      take(planned, one.planned_position);
      take(forecast, one.forecast.position);
    }
  }

  /// Collective: what the ranks have in common must be the same in all their bytes.
  void require_one_save(const SavedState& saved) {
    Hash plan;
    Hash states;
    for (const SavedParameter& one : saved.parameters) {
      plan.add(one.frozen ? 1 : 0).add(one.planned_position).add(one.steps_unused);
      if (one.state_shape.replicated) states.add(as_text(one.state.data, one.state.count));
    }
    const auto require = [&](std::uint64_t value, const char* difference) {
      if (all_agree(channel_, value)) return;
      const Disagreement found(channel_, value);
      throw UsageError(cat("the saved states of rank 0 and of ", rank_list(found.others), " ",
                           difference, ". Restore what the ranks of one run saved after one step."),
                       {.ranks = found.others});
    };
    require(saved.step, "are from different steps");
    require(plan.value(), "have different plans");
    require(states.value(), "differ in wire state that should be replicated");
  }

  void resume_plan(const SavedState& saved) {
    std::vector<ParamId> order(model_.size());
    std::vector<std::uint64_t> steps_unused;
    std::vector<Forecast::Learnt> learnt;
    for (ParamId id = 0; id < model_.size(); ++id) {
      const SavedParameter& one = saved.parameters[id];
      order[one.planned_position] = id;
      steps_unused.push_back(one.steps_unused);
      learnt.push_back(one.forecast);
      model_.set_frozen(id, one.frozen);
      parts_.replanner.want_frozen(id, one.wants_frozen);
    }
    parts_.state.resume(saved.step, same_bits<double>(saved.loss_scale));
    parts_.forecast.resume(learnt, saved.informed);
    parts_.replanner.drift().history() = saved.drift;
    parts_.schedule.resume(std::move(order), std::move(steps_unused));
    parts_.replanner.replan(false);
    parts_.local.start_over();
    parts_.finalizer.norm().forget_result();
  }

  void resume_wire(const SavedState& saved, bool own) {
    WireStates& states = memory_.states();
    std::vector<ParamId> with_state;  // frozen ones too
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (saved.parameters[id].state.count > 0) with_state.push_back(id);
    }
    states.provide(with_state);
    channel_.drain();
    for (ParamId id = 0; id < model_.size(); ++id) {
      const SavedParameter& one = saved.parameters[id];
      const bool take_state = one.state.count > 0 && (own || one.state_shape.replicated);
      if (states.has(id)) states.assign(id, take_state ? one.state.data : nullptr);
      if (!has_residual(id, one.frozen)) continue;
      const View residual = memory_.residuals()->view(id);
      if (own) {
        channel_.device().write(residual, one.residual.data, channel_.stream());
      } else {
        channel_.device().transfer(zeroing(residual), channel_.stream());
      }
    }
  }

  ReducerCore::Lasting parts_;
  Model& model_;
  Channel& channel_;
  WireMemory& memory_;
};

}  // namespace gradsync::detail
