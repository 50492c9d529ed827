#pragma once

#include <cstdint>
#include <vector>

#include "gradsync/detail/reducer/finalizer.hpp"
#include "gradsync/detail/reducer/step_metrics.hpp"
#include "gradsync/detail/reducer/step_pin.hpp"
#include "gradsync/detail/reducer/step_state.hpp"

namespace gradsync::detail {

/// The reducer's part in CUDA graphs: it pins the step that is captured, and brings the host's
/// state up to date after a replay. `StepGraph` and `AdapterAccess` have the contracts.
class StepCapture {
 public:
  /// What the host knows after a captured step, and so after each replay of it.
  struct HostState {
    std::vector<bool> filled;
    bool has_result = false;
    bool measured = false;
    double loss_scale = 1;
    StepReport report;
  };

  StepCapture(StepState& state, Channel& channel, const Schedule& schedule, LocalGradients& local,
              StreamOrder& streams, Finalizer& finalizer, StepProtocol& protocol, StepPin& pin,
              StepMetrics& metrics)
      : state_(state),
        channel_(channel),
        schedule_(schedule),
        local_(local),
        streams_(streams),
        finalizer_(finalizer),
        protocol_(protocol),
        pin_(pin),
        metrics_(metrics) {}

  void pin() {
    const auto lock = state_.enter("capturing a step", Phase::open);
    if (state_.last_report().outcome != Outcome::reduced || state_.last_report().replanned) {
      throw UsageError(
          "a step can be captured only after one that was reduced and kept its plan. "
          "Run a few steps first.");
    }
    if (schedule_.wire_memory().states().any_on_host()) {
      throw UsageError("a step cannot be captured, because the wire keeps state on the host.");
    }
    pin_.acquire();
  }

  void unpin() noexcept {
    const auto lock = state_.lock();
    pin_.release();
  }

  Owner fix_addresses() {
    const auto lock = state_.enter("capturing a step", Phase::open);
    local_.promise_addresses();
    return schedule_.scratch_owner();
  }

  void follow(Stream stream) {
    const auto lock = state_.enter("capturing a step", Phase::open);
    streams_.use(stream);
  }

  void queue_deferred_work() { finalizer_.settle_wire(); }

  /// Queues all that the last step has put off, and makes `stream` wait for it.
  HostState settle(Stream stream) {
    const auto lock = state_.enter("ending a capture", Phase::idle);
    state_.label("a capture");
    streams_.communicate(stream, [&] { queue_deferred_work(); });
    HostState known{{},
                    finalizer_.norm().has_result(),
                    finalizer_.norm().measured(),
                    state_.declared().loss_scale,
                    state_.last_report()};
    for (ParamId id = 0; id < local_.size(); ++id) known.filled.push_back(local_[id].filled());
    return known;
  }

  /// Collective: a step whose device work is a captured one, which `launch` queues on `stream`.
  template <class LaunchGraph>
  const StepReport& replay(const HostState& captured, Stream stream, LaunchGraph launch) {
    const auto lock = state_.enter("replay", Phase::idle);
    const Declaration& declared = state_.declared();
    if (declared.weight != 1 || declared.loss_scale != captured.loss_scale) {
      throw UsageError("a replay keeps the weight and the loss scale that were captured.");
    }
    channel_.check();
    const auto began = Clock::now();
    Seconds queuing{};
    channel_.fail_if_throws([&] {
      channel_.label({"a replay", declared.step});
      streams_.communicate(stream, [&] { queue_deferred_work(); });
      launch();
      queuing = Clock::now() - began;
      streams_.hand_to(channel_.stream());
      // No ordinary step has this plan, so ranks that do not all replay get a MismatchError.
      protocol_.begin_record(declared).values().put(StepRecord::plan, ~schedule_.hash());
      metrics_.write(protocol_.mine());
      protocol_.combine(declared.step);
    });
    local_.end_replay(captured.filled);
    finalizer_.norm().end_replay(captured.has_result, captured.measured);
    report_replay(captured.report, Clock::now() - began, queuing);
    state_.end_step();
    return state_.last_report();
  }

 private:
  /// A replay does what the captured step did, in its own time. One call queues all its buckets.
  void report_replay(const StepReport& captured, Seconds exposed, Seconds queuing) {
    StepReport& report = state_.report();
    report = captured;
    report.step = state_.step();
    report.exposed = exposed;
    report.waited = exposed - queuing;
    report.hidden = {};
    metrics_.read(protocol_.combined(), report);
    for (BucketReport& bucket : report.buckets) {
      if (bucket.time > Seconds::zero()) bucket.time = queuing;
    }
  }

  StepState& state_;
  Channel& channel_;
  const Schedule& schedule_;
  LocalGradients& local_;
  StreamOrder& streams_;
  Finalizer& finalizer_;
  StepProtocol& protocol_;
  StepPin& pin_;
  StepMetrics& metrics_;
};

}  // namespace gradsync::detail
