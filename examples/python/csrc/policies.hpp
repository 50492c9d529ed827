#pragma once

// The bucketing policies that only DDP's interface needs.

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "gradsync/core/plan.hpp"

namespace gradsync::python {

/// Buckets of whole tensors, with a cap for each. The last cap stands for the rest.
struct WholeTensors {
  std::vector<std::size_t> caps;
  /// By id, if given: the complex parameters, which then share no bucket with real ones.
  std::vector<bool> is_complex{};

  [[nodiscard]] static bool follows_arrivals() noexcept { return true; }

  [[nodiscard]] Plan plan(const PlanInput& input) const {
    Plan plan;
    extend(plan, input);
    return plan;
  }

  /// Adds buckets for the parameters that are in none yet.
  void extend(Plan& plan, const PlanInput& input) const {
    struct Open {
      std::size_t bucket = 0;
      std::size_t room = 0;
    };
    std::vector<bool> planned(input.parameters.size());
    for (const Bucket& bucket : plan) {
      for (const Piece& piece : bucket) planned[piece.id] = true;
    }
    std::array<Open, 4> real;  // by dtype
    std::array<Open, 4> complex;
    for (const ParamId id : input.order) {
      if (planned[id]) continue;
      const Parameter& parameter = input.parameters[id];
      auto& by_dtype = !is_complex.empty() && is_complex[id] ? complex : real;
      Open& open = by_dtype.at(static_cast<std::size_t>(parameter.dtype));
      if (open.room == 0) {
        open = {plan.size(), caps[std::min(plan.size(), caps.size() - 1)]};
        plan.emplace_back();
      }
      plan[open.bucket].push_back({id, 0, parameter.count()});
      open.room -= std::min(open.room, parameter.count() * size_of(input.accumulation[id]));
    }
  }
};

/// For a hook, which may keep state for each bucket: they stay as they are, and parameters that
/// are unfrozen get new ones behind them. It needs a wire with `fixed_buckets`.
struct FixedBuckets {
  WholeTensors tensors;
  std::shared_ptr<Plan> so_far = std::make_shared<Plan>();

  [[nodiscard]] static bool follows_arrivals() noexcept { return false; }

  [[nodiscard]] Plan plan(const PlanInput& input) const {
    tensors.extend(*so_far, input);
    return *so_far;
  }
};

}  // namespace gradsync::python
