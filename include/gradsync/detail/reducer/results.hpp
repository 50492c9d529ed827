#pragma once

#include "gradsync/detail/reducer/concurrent_writes.hpp"
#include "gradsync/detail/reducer/launcher.hpp"

namespace gradsync::detail {

/// The calls that read a step's gradients, measure and clip them, and drop them. `ReducerBase` has
/// their contracts.
class Results final : public NormHolder {
 public:
  using Lock = StepState::Lock;

  Results(StepState& state, ConcurrentWrites& writes, const Model& model, Schedule& schedule,
          LocalGradients& local, StreamOrder& streams, Finalizer& finalizer,
          const Launcher& launcher)
      : state_(state),
        writes_(writes),
        model_(model),
        schedule_(schedule),
        local_(local),
        streams_(streams),
        finalizer_(finalizer),
        launcher_(launcher) {}

  bool has_gradient(ParamId id) {
    const Lock lock = state_.enter(id, "has_gradient", Phase::finishing);
    return state_.phase() == Phase::idle && local_[id].filled();
  }

  View gradient(ParamId id) {
    const Lock lock = state_.enter(id, "gradient", Phase::idle);
    if (local_[id].filled()) return finalizer_.own_part(id);
    return {nullptr, 0, model_.accumulation()[id], model_.memory()};
  }

  Owner storage(ParamId id) {
    const Lock lock = state_.enter(id, "storage", Phase::open);
    return schedule_.gradients().owner(id);
  }

  View residual(ParamId id, Stream stream) {
    const Lock lock = state_.enter(id, "residual", Phase::idle);
    const auto& residuals = schedule_.wire_memory().residuals();
    if (!residuals || !residuals->has(id)) return {nullptr, 0, DType::f32, model_.memory()};
    state_.label("residual");
    schedule_.wire_memory().promise_addresses();
    streams_.communicate(stream, [&] { finalizer_.settle_wire(); });
    return residuals->view(id);
  }

  void with_norm(const char* call, Stream stream,
                 const std::function<void(GradientNorm&)>& work) override {
    const Lock lock = state_.enter(call, Phase::idle);
    finalizer_.norm().require_result(call);
    state_.label("the norm");
    streams_.communicate(stream, [&] { work(finalizer_.norm()); });
  }

  void clear(Stream stream, bool zero_places) {
    const Lock lock = writes_.enter_after_copies("clear");
    launcher_.require_no_launch("clear");
    writes_.require_no_open_slot("clear");
    if (state_.phase() == Phase::idle) {
      streams_.hand_to(stream);
    } else {
      for (ParamId id = 0; id < model_.size(); ++id) local_.order_stream(id, stream);
    }
    local_.clear(0, model_.size(), stream, zero_places);
    finalizer_.norm().forget_result();
    state_.set_spoiled(false);
  }

  void clear(ParamId id, Stream stream) {
    Lock lock = state_.enter(id, "clear", Phase::open);
    writes_.await_writer(lock, id);
    if (local_[id].launched() && !model_[id].frozen) {
      state_.misuse(id, "cannot be cleared: its bucket has left.");
    }
    local_.order_stream(id, stream, state_.phase() == Phase::idle);
    local_.clear(id, id + 1, stream, true);
    finalizer_.norm().forget_result();
  }

 private:
  StepState& state_;
  ConcurrentWrites& writes_;
  const Model& model_;
  Schedule& schedule_;
  LocalGradients& local_;
  StreamOrder& streams_;
  Finalizer& finalizer_;
  const Launcher& launcher_;
};

}  // namespace gradsync::detail
