#pragma once

// The policies that only DDP's interface needs.

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/launch_order.hpp"
#include "gradsync/adapters/torch/detail/tensor.hpp"
#include "gradsync/core/wire.hpp"
#include "interpreter.hpp"

namespace gradsync::python {

/// Buckets of whole tensors, with a cap for each. The last cap stands for the rest.
struct WholeTensors {
  std::vector<std::size_t> caps;
  bool for_hook = false;

  /// Hooks keep state for each bucket, so theirs must stay as they are.
  [[nodiscard]] bool follows_arrivals() const noexcept { return !for_hook; }

  [[nodiscard]] Plan plan(const PlanInput& input) const {
    struct Open {
      std::size_t bucket = 0;
      std::size_t room = 0;
    };
    Plan plan;
    std::array<Open, 4> by_dtype;
    for (const ParamId id : input.order) {
      const Parameter& parameter = input.parameters[id];
      Open& open = by_dtype.at(static_cast<std::size_t>(parameter.dtype));
      if (open.room == 0) {
        open = {plan.size(), caps[std::min(plan.size(), caps.size() - 1)]};
        plan.emplace_back();
      }
      plan[open.bucket].push_back({id, 0, parameter.count()});
      open.room -= std::min(open.room, parameter.count() * size_of(input.accumulation[id]));
    }
    return plan;
  }
};

/// Hands each bucket to a Python function, which runs a DDP communication hook on it.
struct HookWire {
  std::shared_ptr<Interpreter> python;
  Shared run;
  std::optional<c10::Stream> stream;  ///< The exchange's.
  bool takes_late_parts;

  [[nodiscard]] WireTraits traits() const noexcept {
    return {.name = "a communication hook", .alignment = 1, .repairs = takes_late_parts};
  }
  static std::size_t scratch_bytes(const BucketShape& /*shape*/) noexcept { return 0; }

  void reduce(Exchange& exchange) const {
    using detail::autograd::view_of;
    const BucketShape& shape = exchange.shape();
    std::vector<ParamId> ids;
    for (const Piece& piece : exchange.pieces()) ids.push_back(piece.id);
    // A hook divides by the number of ranks itself.
    const double scale = exchange.local_scale() * exchange.common_scale() * shape.ranks();
    const detail::autograd::LaunchOrder::OwnCollectives own;
    const c10::OptionalStreamGuard on_stream(stream);
    python->call([&] {
      const py::call_guard<py::gil_scoped_release> released;
      const py::cpp_function gather(
          [&](const at::Tensor& flat) { exchange.gather(view_of(flat), scale); }, released);
      const py::cpp_function scatter(
          [&](const at::Tensor& flat) { exchange.scatter(view_of(flat)); }, released);
      (*run)(exchange.index(), exchange.is_last(), exchange.is_repair(), ids, shape.count,
             detail::autograd::scalar_type(shape.dtype), gather, scatter,
             py::cpp_function([&] { return python->gave_up(); }));
    });
  }
};

}  // namespace gradsync::python
