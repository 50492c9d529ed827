#pragma once

// What the user's loop has done between backward passes, and what follows from that.

#include <cstdint>
#include <utility>

namespace gradsync::detail::autograd {

/// Decides whether a backward pass reduces. As in PyTorch's DDP, `no_sync` takes effect in forward.
/// A pass with no forward since the last one goes by the switch as it stands.
class SyncChoice {
 public:
  void note_forward(bool reduces) noexcept {
    last_ = reduces ? Forward::reducing : Forward::accumulating;
    any_reducing_ |= reduces;
  }

  bool take(bool switched_on) noexcept {
    const bool any_reducing = std::exchange(any_reducing_, false);
    switch (std::exchange(last_, Forward::none)) {
      case Forward::reducing: return true;
      case Forward::accumulating: return switched_on && any_reducing;
      case Forward::none: break;
    }
    return switched_on;
  }

 private:
  enum class Forward : std::uint8_t { none, reducing, accumulating };

  Forward last_ = Forward::none;
  bool any_reducing_ = false;
};

/// A step's tag: what this rank has done with the step before. If one rank has run its optimizer
/// while another is still adding to the same gradients, their backward passes have slipped apart.
/// So have they if one has run it on gradients that no step has just produced.
class LoopProgress {
 public:
  void note_update() noexcept { updated_ = true; }
  void note_accumulation() noexcept { went_on_ = true; }
  /// A forward pass before the optimizer's step need not belong to the next batch.
  void note_forward() noexcept { went_on_ |= optimized_; }
  /// Optimizers that run one after another count once, since ranks may have different numbers.
  void note_optimizer_step(bool with_gradients) noexcept {
    updated_ = optimized_ = true;
    if (with_gradients && std::exchange(went_on_, false)) ++local_updates_;
  }
  /// For optimizers that leave no other trace, such as `p.data -= ...`.
  void note_cleared() noexcept { cleared_ = true; }
  [[nodiscard]] bool updated_without_clearing() const noexcept {
    return had_result_ && updated_ && !cleared_;
  }

  /// After a step with no result, ranks need not agree on whether to run their optimizers.
  [[nodiscard]] std::uint64_t tag() const noexcept {
    const std::uint64_t local = 3 * local_updates_;
    if (!had_result_) return local;
    if (updated_) return local + 1;
    return local + (cleared_ ? 2 : 0);
  }

  void end_step(bool with_result) noexcept {
    *this = {};
    had_result_ = with_result;
  }

 private:
  bool had_result_ = false;
  bool updated_ = false;
  bool cleared_ = false;
  bool optimized_ = false;
  bool went_on_ = false;  ///< To a batch for which there has been no step.
  std::uint64_t local_updates_ = 0;
};

}  // namespace gradsync::detail::autograd
