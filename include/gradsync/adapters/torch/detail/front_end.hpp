#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <vector>

#include "gradsync/adapters/torch/detail/module_state.hpp"

namespace gradsync::detail::autograd {

/// Which buffers are asked for.
enum class Listing : std::uint8_t {
  before_forward,       ///< Those under the default rule.
  after_step,           ///< All that are not local.
  after_step_in_graph,  ///< The same while a CUDA graph exists, which needs them in place.
};

/// What an `AutogradReducer` asks of the code that holds it: the Python wrapper, or
/// `TorchReducer`. Each callback is optional.
struct FrontEnd {
  /// Whether a pass whose graph has none of the wrapper's outputs stays on this rank. It is told
  /// whether the wrapper has had a forward since its last pass.
  std::function<bool(bool had_forward)> is_local_pass{};
  /// Called as a step begins.
  std::function<void()> begin_step{};
  /// Called before the gradients are looked at for a pass of any kind, or for a step without one.
  std::function<void()> before_pass{};
  /// Called when a pass that is no step has ended.
  std::function<void()> after_local_pass{};
  /// Called when a step's backward pass has ended. If it throws, the step is abandoned.
  std::function<void()> check_pass{};
  /// For a job that may lose ranks: called when a step has its result on this rank, or has ended in
  /// `failure`. Returns whether it counts. If not, `after_step` must replace the reducer. It may
  /// change the `verdict`, which a step that is complete on every rank throws.
  std::function<bool(const std::exception_ptr& failure, std::exception_ptr& verdict)>
      agree_on_step{};
  /// Runs when a step's result is in the gradients, or when the step has none.
  std::function<void(bool reduced)> after_step{};
  /// The buffers that are about to be written. If `graph_lives`, copies stand in for those that a
  /// graph may have saved.
  std::function<std::vector<NamedTensor>(Listing, bool graph_lives)> list_buffers{};
  /// Whether a kernel says that it has added to this parameter's main grad. It resets the mark.
  std::function<bool(std::size_t)> take_added_mark{};
  /// Throws the exception in flight in the form in which it should leave `backward`.
  std::function<void()> rethrow{};
};

}  // namespace gradsync::detail::autograd
