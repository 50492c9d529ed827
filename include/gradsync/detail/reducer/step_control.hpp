#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>

#include "gradsync/detail/reducer/concurrent_writes.hpp"
#include "gradsync/detail/reducer/launcher.hpp"
#include "gradsync/detail/reducer/parameter_sync.hpp"

namespace gradsync::detail {

/// The calls that steer a step: this rank's declarations, manual launches, and the two halves of
/// `finish`. `ReducerBase` and `AdapterAccess` have their contracts.
class StepControl {
 public:
  using Lock = StepState::Lock;

  StepControl(StepState& state, ConcurrentWrites& writes, Channel& channel,
              const LocalGradients& local, StreamOrder& streams, Launcher& launcher,
              const StepPin& pin, ParameterSync& parameters, ExitNotice& notice,
              const Options& options)
      : state_(state),
        writes_(writes),
        channel_(channel),
        local_(local),
        streams_(streams),
        launcher_(launcher),
        pin_(pin),
        parameters_(parameters),
        notice_(notice),
        trace_(options.trace.get()),
        check_every_(options.check_replicas_every) {}

  void set_weight(double weight) {
    const Lock lock = state_.enter("set_weight", Phase::open);
    launcher_.require_no_launch("set_weight");
    state_.set_weight(weight);
  }

  void set_loss_scale(double scale) {
    const Lock lock = state_.enter("set_loss_scale", Phase::open);
    launcher_.require_no_launch("set_loss_scale");
    state_.set_loss_scale(scale);
  }

  void set_accumulating(bool on) {
    const Lock lock = state_.enter("set_accumulating", Phase::open);
    launcher_.set_accumulating(on);
  }

  void launch(std::size_t buckets) {
    const Lock lock = writes_.enter_after_copies("launch");
    launcher_.for_each_waiting(buckets, [&](ParamId id) {
      if (local_[id].launched()) return;
      if (local_[id].leased()) {
        state_.misuse(id, "has an open slot. Commit it before its bucket is launched.");
      }
      if (local_[id].stable() && !launcher_.ready(id)) {
        state_.misuse(
            id, "is a stable place. Declare it final or skip it before its bucket is launched.");
      }
    });
    state_.open();
    on_device(channel_, [&] { launcher_.launch_below(buckets, true); });
  }

  void launch_ready() {
    const Lock lock = state_.enter("launch_ready", Phase::open);
    if (state_.phase() == Phase::open) on_device(channel_, [&] { launcher_.launch_ready(); });
  }

  std::optional<std::size_t> next_bucket(bool only_if_ready) {
    const Lock lock = state_.enter("launch", Phase::open);
    const bool wanted =
        !only_if_ready || (state_.phase() == Phase::open && launcher_.next_is_ready());
    return wanted ? launcher_.next() : std::nullopt;
  }

  std::optional<ParamId> launch_next(bool overlapped) {
    const Lock lock = writes_.enter_after_copies("launch");
    const std::optional<std::size_t> bucket = launcher_.next();
    if (!bucket) throw UsageError("launch_next was called with no bucket left.", {state_.step()});
    std::optional<ParamId> unfinished;
    launcher_.for_each_waiting(*bucket + 1, [&](ParamId id) {
      const bool may_be_written = local_[id].leased() || local_[id].stable();
      if (may_be_written && !launcher_.ready(id)) unfinished = id;
    });
    state_.open();
    if (unfinished) state_.set_spoiled(true);
    on_device(channel_, [&] { launcher_.launch_below(*bucket + 1, overlapped); });
    return unfinished;
  }

  void await_launched() {
    if (const Lock lock = state_.lock(); state_.phase() == Phase::open) launcher_.flush();
    launcher_.await_thread();
  }

  /// With `waits`, the caller calls `wait` next.
  void start_finish(Stream stream, Ending ending, bool waits = false) {
    const Lock lock = writes_.enter_after_copies(ending == Ending::abandon ? "abandon" : "finish");
    if (state_.spoiled()) ending = Ending::abandon;
    if (ending != Ending::abandon) writes_.require_no_open_slot("finish");
    state_.begin_finishing(ending, launcher_.any_launched());
    writes_.notify();
    on_device(channel_, [&] {
      streams_.use(stream);
      launcher_.finish(waits);
    });
  }

  const StepReport& wait(Stream stream) {
    Lock lock = state_.enter("wait", Phase::finishing);
    if (state_.phase() != Phase::finishing) {
      throw UsageError("wait was called with no start_finish before it.");
    }
    lock.unlock();
    const std::exception_ptr rejection = launcher_.await_conclusion();
    lock.lock();

    const Clock::time_point began = state_.declared().finish_began;
    state_.report().exposed = Clock::now() - began;
    if (trace_ != nullptr) trace_->span("finish", channel_.rank(), state_.step(), began);
    state_.end_step();
    launcher_.set_accumulating(false);
    rejected_ = rejection != nullptr;
    on_device(channel_, [&] { streams_.hand_to(stream); });
    if (rejection) {
      notice_.note_shared_error();
      std::rethrow_exception(rejection);
    }

    // A rank that has joined need not keep up with the others' parameters.
    const StepReport& report = state_.last_report();
    const bool due = check_every_ > 0 && state_.step() % check_every_ == 0;
    if (due && report.joined.empty() && !pin_.active()) parameters_.check_replicas(lock, stream);
    return report;
  }

  [[nodiscard]] bool was_rejected() const noexcept {
    return state_.phase() == Phase::idle && rejected_;
  }

 private:
  StepState& state_;
  ConcurrentWrites& writes_;
  Channel& channel_;
  const LocalGradients& local_;
  StreamOrder& streams_;
  Launcher& launcher_;
  const StepPin& pin_;
  ParameterSync& parameters_;
  ExitNotice& notice_;
  Trace* trace_;
  std::uint64_t check_every_;
  bool rejected_ = false;  ///< The last step ended in an error on every rank.
};

}  // namespace gradsync::detail
