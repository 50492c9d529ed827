#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "gradsync/detail/reducer/contributions.hpp"
#include "gradsync/detail/reducer/results.hpp"
#include "gradsync/detail/reducer/setup.hpp"
#include "gradsync/detail/reducer/step_capture.hpp"
#include "gradsync/detail/reducer/step_control.hpp"

namespace gradsync::detail {

/// Builds the parts of a reducer and connects them. It has no logic of its own, and no part refers
/// to it. docs/architecture.md has a diagram.
class ReducerCore {
 public:
  /// Collective.
  ReducerCore(std::vector<Parameter> parameters, Options options, Policies policies)
      : options_(std::move(options)),
        channel_(std::move(policies.backend), options_.wait),
        model_(agreed_model(std::move(parameters), options_, policies, channel_)),
        schedule_(model_, channel_, std::move(policies.bucketing),
                  std::move(policies.precision.wire), options_.block_elements),
        unused_(model_, channel_, schedule_, std::move(policies.unused)) {
    if (options_.broadcast_parameters) parameters_.broadcast(0, {});
  }
  ReducerCore(const ReducerCore&) = delete;
  ReducerCore& operator=(const ReducerCore&) = delete;

  ~ReducerCore() { launcher_.stop(); }

  /// Call it when the reducer is destroyed. A graph or an adapter may keep this object for longer.
  void on_reducer_destroyed() noexcept {
    if (const char* reason = notice_.reason(state_.phase() != Phase::idle)) {
      launcher_.stop();
      notice_.send(channel_, reason);
    }
  }

  // The parts that take the caller's calls
  Contributions& contributions() noexcept { return contributions_; }
  StepControl& control() noexcept { return control_; }
  Results& results() noexcept { return results_; }
  ParameterSync& parameters() noexcept { return parameters_; }
  StepCapture& capture() noexcept { return capture_; }
  StepMetrics& metrics() noexcept { return metrics_; }

  // The parts that the caller asks for facts
  StepState& state() noexcept { return state_; }
  Channel& channel() noexcept { return channel_; }
  StepProtocol& protocol() noexcept { return protocol_; }
  [[nodiscard]] const Options& options() const noexcept { return options_; }
  [[nodiscard]] const Model& model() const noexcept { return model_; }
  [[nodiscard]] const Plan& plan() const noexcept { return schedule_.plan(); }
  [[nodiscard]] View block() const noexcept { return schedule_.gradients().block(); }

  /// The parts that hold what a reducer carries from step to step, for a checkpoint or an
  /// optimizer.
  struct Lasting {
    StepState& state;
    Channel& channel;
    Model& model;
    Schedule& schedule;
    Forecast& forecast;
    Replanner& replanner;
    LocalGradients& local;
    Finalizer& finalizer;
    StreamOrder& streams;
    const StepPin& pin;
  };
  Lasting lasting() noexcept {
    return {state_,     channel_, model_,     schedule_, forecast_,
            replanner_, local_,   finalizer_, streams_,  pin_};
  }

 private:
  [[nodiscard]] Trace* trace() const noexcept { return options_.trace.get(); }
  [[nodiscard]] StepRecord blank_record() const {
    return {model_.size(), static_cast<std::size_t>(channel_.size()), metrics_.record_words()};
  }

  // What the ranks have agreed on
  Options options_;
  Channel channel_;
  Model model_;
  Schedule schedule_;

  // This rank's gradients and its step
  StreamOrder streams_{channel_.device(), channel_.stream()};
  DeferredCopies deferred_{model_, schedule_.gradients(), channel_.device(), streams_};
  LocalGradients local_{model_, schedule_.gradients(), channel_, streams_, deferred_};
  Forecast forecast_{model_.size()};
  StepState state_{channel_, model_, schedule_.plan(), local_, options_.reduction};
  ConcurrentWrites writes_{state_, local_, channel_, options_.wait.deadline};
  ExitNotice notice_;
  StepMetrics metrics_{options_.metrics, channel_.rank(), channel_.size()};

  // A step's collectives
  StepProtocol protocol_{channel_, options_.reduction, blank_record()};
  Finalizer finalizer_{model_, channel_, schedule_, local_, options_.measure_norm};
  BucketExchange exchange_{
      model_, channel_, schedule_, local_, deferred_, finalizer_.squares(), state_.declared()};
  BucketSender sender_{channel_,          schedule_,       local_, exchange_,
                       state_.declared(), state_.report(), trace()};
  StepPin pin_{model_, blank_record()};
  Replanner replanner_{model_, channel_, schedule_, forecast_, trace()};
  RecordWriter writer_{model_, schedule_, local_, forecast_, replanner_, pin_};
  UnusedCheck unused_;
  StepRunner runner_{{protocol_, sender_, writer_, unused_, pin_, replanner_, finalizer_, metrics_},
                     channel_,
                     schedule_,
                     local_,
                     streams_,
                     state_.declared(),
                     state_.report(),
                     trace()};
  Launcher launcher_{runner_,   channel_,          schedule_,       local_,
                     forecast_, state_.declared(), state_.report(), options_.wait};

  // The caller's calls
  Contributions contributions_{state_,    writes_,   model_,     channel_, local_,  deferred_,
                               forecast_, launcher_, replanner_, pin_,     options_};
  Results results_{state_, writes_, model_, schedule_, local_, streams_, finalizer_, launcher_};
  ParameterSync parameters_{state_, model_, channel_, schedule_, streams_, notice_};
  StepControl control_{state_,    writes_, channel_,    local_,  streams_,
                       launcher_, pin_,    parameters_, notice_, options_};
  StepCapture capture_{state_,     channel_,  schedule_, local_,  streams_,
                       finalizer_, protocol_, pin_,      metrics_};
};

}  // namespace gradsync::detail
