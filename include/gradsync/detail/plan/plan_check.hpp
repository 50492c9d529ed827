#pragma once

#include <cstddef>
#include <vector>

#include "gradsync/core/plan.hpp"

#include "gradsync/detail/plan/model.hpp"

namespace gradsync::detail {

/// Throws `PlanError` unless `plan` keeps the rules of `Plan` for `input`.
inline void check_plan(const Plan& plan, const PlanInput& input) {
  const auto parameters = input.parameters;
  std::vector<std::size_t> left(parameters.size());
  for (const ParamId id : input.order) left[id] = parameters[id].count();

  for (std::size_t b = 0; b < plan.size(); ++b) {
    if (plan[b].empty()) throw PlanError(cat("bucket ", b, " of the plan is empty."));
    for (const Piece& piece : plan[b]) {
      if (piece.id >= parameters.size()) {
        throw PlanError(cat("bucket ", b, " of the plan has parameter ", piece.id,
                            ", but there are ", parameters.size(), " parameters."));
      }
      const Parameter& parameter = parameters[piece.id];
      const Parameter& first = parameters[plan[b].front().id];
      if (left[piece.id] == 0) {
        refuse<PlanError>(parameter, "is in bucket ", b,
                          " of the plan, but it is frozen, empty or in a bucket already.");
      }
      const std::size_t next = parameter.count() - left[piece.id];
      if (piece.offset != next || piece.count == 0 || piece.count > left[piece.id]) {
        refuse<PlanError>(parameter, "has a piece of ", piece.count, " elements at ", piece.offset,
                          " in bucket ", b, " of the plan, but its next piece must have 1 to ",
                          left[piece.id], " elements at ", next, ".");
      }
      if (parameter.dtype != first.dtype) {
        refuse<PlanError>(parameter, "is ", name_of(parameter.dtype), ", but shares bucket ", b,
                          " of the plan with ", quote(first.name), ", which is ",
                          name_of(first.dtype), ".");
      }
      left[piece.id] -= piece.count;
    }
  }
  for (const ParamId id : input.order) {
    if (left[id] > 0) {
      refuse<PlanError>(parameters[id], "has ", left[id], " elements in no bucket of the plan.");
    }
  }
}

}  // namespace gradsync::detail
