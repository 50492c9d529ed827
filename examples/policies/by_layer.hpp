#pragma once

#include <gradsync/core/plan.hpp>
#include <string_view>

/// Bucketing: one bucket for each layer, which is the part of a name before the first dot.
struct ByLayer {
  static gradsync::Plan plan(const gradsync::PlanInput& input) {
    gradsync::Plan plan;
    const gradsync::Parameter* previous = nullptr;
    for (const gradsync::ParamId id : input.order) {
      const gradsync::Parameter& parameter = input.parameters[id];
      if (previous == nullptr || layer(*previous) != layer(parameter) ||
          previous->dtype != parameter.dtype) {
        plan.emplace_back();
      }
      plan.back().push_back({.id = id, .offset = 0, .count = parameter.count()});
      previous = &parameter;
    }
    return plan;
  }

  static std::string_view layer(const gradsync::Parameter& parameter) {
    return std::string_view(parameter.name).substr(0, parameter.name.find('.'));
  }
};

static_assert(gradsync::BucketingPolicy<ByLayer>);
