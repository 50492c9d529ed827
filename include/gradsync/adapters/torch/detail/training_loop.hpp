#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <utility>

#include "gradsync/adapters/torch/detail/sync_choice.hpp"

namespace gradsync::detail::autograd {

/// What the user's loop has done since the last step.
class LoopProgress {
 public:
  /// It may come from any thread, without the reducer's lock.
  void note_forward() noexcept { had_forward_ = true; }

  void note_pass(PassKind kind) noexcept {
    ++passes_;
    since_.went_on = true;
    (kind == PassKind::local ? since_.local_pass : since_.accumulated) = true;
  }

  /// A parameter was written to. Beside an optimizer that says nothing, as it may be undone.
  void note_write() noexcept { since_.written |= !has_optimizer_; }
  /// For optimizers that leave no other trace, such as `p.data -= ...`.
  void note_cleared() noexcept {
    since_.cleared = true;
    since_.used_up_locally |= since_.accumulated;
  }

  /// Optimizers that run one after another count once, since ranks may have different numbers.
  void note_optimizer_step(bool with_gradients) noexcept {
    // A forward pass before the optimizer's step need not belong to the next batch.
    since_.went_on |= had_forward_.exchange(false) && since_.optimized;
    has_optimizer_ = since_.optimized = true;
    if (with_gradients && std::exchange(since_.went_on, false)) ++since_.local_updates;
  }

  void end_step(bool with_result) noexcept {
    ++steps_;
    ++passes_;
    // A loop may go over to updates by hand.
    steps_left_alone_ = since_.optimized ? 0 : steps_left_alone_ + (since_.cleared ? 1 : 0);
    if (steps_left_alone_ > 32) has_optimizer_ = false;
    since_ = {.had_result = with_result};
    had_forward_ = false;
  }

  [[nodiscard]] std::uint64_t steps() const noexcept { return steps_; }
  /// Any thread may ask.
  [[nodiscard]] std::uint64_t passes() const noexcept { return passes_; }
  [[nodiscard]] bool has_optimizer() const noexcept { return has_optimizer_; }
  [[nodiscard]] bool had_forward() const noexcept { return had_forward_; }
  [[nodiscard]] bool accumulated() const noexcept { return since_.accumulated; }
  [[nodiscard]] bool had_local_pass() const noexcept { return since_.local_pass; }
  [[nodiscard]] bool updated() const noexcept { return since_.optimized || since_.written; }
  [[nodiscard]] bool cleared() const noexcept { return since_.cleared; }

  /// Whether an optimizer that runs now uses the last step's gradients, and is meant to.
  [[nodiscard]] bool follows_its_step() const noexcept {
    return since_.had_result && !since_.accumulated && !(since_.local_pass && since_.cleared);
  }
  /// With no optimizer, gradients that were accumulated and then cleared are the sign of that.
  [[nodiscard]] bool updated_under_no_sync() const noexcept {
    return has_optimizer_ ? since_.accumulated && since_.local_updates > 0 : since_.used_up_locally;
  }
  [[nodiscard]] bool updated_without_clearing() const noexcept {
    return since_.had_result && updated() && !since_.cleared;
  }

  /// The step's tag. If one rank has run its optimizer while another is still adding to the same
  /// gradients, their backward passes have slipped apart. Local updates may differ by rank and be
  /// undone, and one rank may update for all. So if the replicas are `checked`, a rank that has
  /// made local updates gives no tag, clearing counts as updating, and a write does not.
  [[nodiscard]] std::optional<std::uint64_t> tag(bool checked) const noexcept {
    if (checked && since_.local_updates > 0) return std::nullopt;
    const std::uint64_t local = 3 * since_.local_updates;
    // After a step with no result, ranks need not agree on whether to run their optimizers.
    if (!since_.had_result) return local;
    if (since_.optimized || (checked ? since_.cleared : since_.written)) return local + 1;
    return local + (since_.cleared ? 2 : 0);
  }

 private:
  struct SinceStep {
    bool had_result = false;
    bool written = false;
    bool cleared = false;
    bool optimized = false;
    bool accumulated = false;
    bool used_up_locally = false;
    bool local_pass = false;
    bool went_on = false;  ///< To a batch for which there has been no step.
    std::uint64_t local_updates = 0;
  };

  SinceStep since_;
  std::atomic<bool> had_forward_ = false;
  std::uint64_t steps_ = 0;
  std::atomic<std::uint64_t> passes_ = 0;
  std::uint64_t steps_left_alone_ = 0;  ///< By the optimizer, though their gradients were cleared.
  bool has_optimizer_ = false;
};

}  // namespace gradsync::detail::autograd
