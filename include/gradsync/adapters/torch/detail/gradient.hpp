#pragma once

#include "gradsync/adapters/torch/detail/gradient_memory.hpp"

namespace gradsync::detail::autograd {

/// Keeps what the user sees of one parameter's gradient in step with the reducer's sum for it.
/// `GradAttribute` does so for `.grad`, and `MainGrad` for `main_grad`.
class Gradient {
 public:
  Gradient() = default;
  Gradient(const Gradient&) = delete;
  Gradient& operator=(const Gradient&) = delete;
  virtual ~Gradient() = default;

  [[nodiscard]] virtual GradientMemory& memory() noexcept = 0;
  /// The tensor in which the user sees the gradient, if there is one.
  [[nodiscard]] virtual at::Tensor shown() const = 0;

  /// Before a pass: makes the reducer hold what the user has left.
  virtual void begin_pass() = 0;

  /// In place of `begin_pass`: this rank contributes nothing to the parameter's gradient.
  virtual void sit_out() { memory().clear(); }

  /// Before autograd accumulates `incoming`. `hooked` says that the user has hooks there. Returns
  /// whether it has taken the gradient, so that autograd must not.
  virtual bool before_accumulation(const at::Tensor& incoming, bool hooked) = 0;
  /// `added` says that a kernel has put its part into the main grad itself.
  virtual void after_accumulation(const at::Tensor& incoming, bool added) = 0;
  /// The reducer has queued the copy that it had put off.
  virtual void note_copied() {}
  /// Whether a kernel may be adding to the reducer's memory.
  [[nodiscard]] virtual bool lent() const noexcept { return false; }

  /// Whether a forward may have kept that memory for a kernel.
  [[nodiscard]] virtual bool lent_for_good() const noexcept { return false; }

  /// After a pass: hands over what no accumulation announced. After one that `threw`, it keeps what
  /// autograd has added, as PyTorch does.
  virtual void end_pass(bool threw) = 0;
  /// Shows the result of a step.
  virtual void publish() = 0;
  /// Takes the gradient away from the user. The caller makes the reducer drop its own.
  virtual void discard() = 0;
};

}  // namespace gradsync::detail::autograd
