#pragma once

#include <utility>
#include <vector>

#include "gradsync/detail/comm/step_protocol.hpp"
#include "gradsync/detail/reducer/finalizer.hpp"
#include "gradsync/detail/reducer/setup.hpp"
#include "gradsync/detail/plan/forecast.hpp"

namespace gradsync::detail {

/// What a reducer is made of. `Step` is its face to the caller, and `Protocol` its face to the
/// peers.
struct Parts {
  /// Collective.
  Parts(std::vector<Parameter> parameters, Options given, Policies& policies)
      : options(std::move(given)),
        channel(std::move(policies.backend), options.wait),
        model(agreed_model(std::move(parameters), options, policies, channel)),
        schedule(model, channel, std::move(policies.bucketing), std::move(policies.precision.wire)),
        intake(model, schedule.gradients(), channel),
        forecast(model.size()),
        finalizer(model, channel, schedule, intake) {
    report.unused.reserve(model.size());
    report.late.reserve(model.size());
  }

  Options options;
  Channel channel;
  Model model;
  Schedule schedule;
  Intake intake;
  Forecast forecast;
  Finalizer finalizer;
  Declaration declared;
  StepReport report;  ///< Of the step that is going on.
  int pinned = 0;     ///< Captured steps that are alive.
};

}  // namespace gradsync::detail
