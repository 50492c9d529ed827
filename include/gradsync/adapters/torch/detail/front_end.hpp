#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "gradsync/adapters/torch/detail/module_state.hpp"

namespace gradsync::detail::autograd {

/// What an `AutogradReducer` asks of the code that holds it: the Python wrapper, or
/// `TorchReducer`. Each callback is optional.
struct FrontEnd {
  /// Called as a step begins.
  std::function<void()> begin_step{};
  /// Runs when a step's result is in the gradients, or when the step has none.
  std::function<void(bool reduced)> after_step{};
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
