#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "gradsync/adapters/torch/detail/module_state.hpp"
#include "gradsync/adapters/torch/detail/pass.hpp"
#include "gradsync/bucketing/by_arrival.hpp"

namespace gradsync::detail::autograd {

/// How an `AutogradReducer` is set up. Each callback is optional.
struct Settings {
  Options options{};
  GradientMode mode = GradientMode::view;
  bucketing::Any bucketing = bucketing::ByArrival{};
  wire::Any wire{};
  /// The wire is a communication hook, on a channel that others use too. So its collectives need an
  /// order among theirs, and its buckets wait for each parameter that is in the pass's graph.
  bool shares_its_channel = false;
  /// `Launch::manual` comes from `overlap=False`, and is logged like any other lack of overlap.
  bool warns_of_manual_launch = false;
  /// The reducer's ranks in the job's numbering, ascending. If empty, its own numbers.
  std::vector<int> ranks{};
  /// Called as a step begins.
  std::function<void()> begin_step{};
  /// Called as a step ends. It lists the buffers that `end_step` is going to return.
  std::function<std::vector<NamedTensor>()> list_buffers{};
  /// Called after a step that was reduced, with whether broadcasts come from this rank. It returns
  /// the buffers to apply rules to. They may be copies of the listed ones, unless a CUDA graph
  /// needs them `in_place`.
  std::function<std::vector<NamedTensor>(bool is_root, bool in_place)> end_step{};
  /// Whether a kernel says that it has added to this parameter's main grad. It resets the mark.
  std::function<bool(std::size_t)> take_added_mark{};
  /// Throws the exception in flight in the form in which it should leave `backward`.
  std::function<void()> rethrow{};
};

}  // namespace gradsync::detail::autograd
