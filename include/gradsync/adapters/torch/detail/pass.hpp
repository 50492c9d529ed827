#pragma once

#include <cstdint>
#include <optional>

#include "gradsync/adapter_access.hpp"
#include "gradsync/adapters/torch/detail/deferred_sources.hpp"
#include "gradsync/adapters/torch/detail/tensor.hpp"

namespace gradsync::detail::autograd {

/// Where the user finds a gradient.
enum class GradientMode : std::uint8_t {
  view,       ///< `.grad` is the reducer's own memory.
  copy,       ///< `.grad` is an ordinary tensor, which the reducer holds on to only in backward.
  main_grad,  ///< `.grad` stays empty, and the reducer's memory has a name of its own.
};

/// What the gradients of one reducer know of the backward pass that is running.
struct Pass {
  ReducerBase* reducer = nullptr;
  AdapterAccess* access = nullptr;
  at::Device device = at::kCPU;
  GradientMode mode = GradientMode::view;
  bool sharded = false;  ///< A step gives this rank only its shards.
  bool reduces = false;  ///< Otherwise the pass only accumulates.
  bool ordered = false;  ///< Another collective can make a bucket leave before it is ready.
  bool creates_graph = false;
  bool any_aside = false;  ///< A `KeptGradient` has to be moved back after the step.
  bool shards_taken =
      false;  ///< The user may be reading the memory of gradients that were dropped.
  DeferredSources deferred{};
  /// A parameter whose `.grad` was written to when its bucket may have been in flight.
  std::optional<ParamId> raced{};

  [[nodiscard]] Stream stream() const { return current_stream(device); }
};

}  // namespace gradsync::detail::autograd
