#pragma once

#include <cstdint>

#include "gradsync/adapters/torch/detail/deferred_sources.hpp"
#include "gradsync/adapters/torch/detail/tensor.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync::detail::autograd {

/// Where the user finds a gradient.
enum class Place : std::uint8_t {
  view,       ///< `.grad` is the reducer's own memory.
  copy,       ///< `.grad` is an ordinary tensor, which the reducer holds on to only in backward.
  main_grad,  ///< `.grad` stays empty, and the reducer's memory has a name of its own.
};

/// What the gradients of one reducer share.
struct Pass {
  ReducerBase* reducer = nullptr;
  at::Device device = at::kCPU;
  Place place = Place::view;
  bool reduces = false;  ///< Otherwise the pass only accumulates.
  DeferredCopies deferred{};

  [[nodiscard]] Stream stream() const { return current_stream(device); }
};

}  // namespace gradsync::detail::autograd
