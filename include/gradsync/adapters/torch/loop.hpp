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
class Progress {
 public:
  void note_update() noexcept { updated_ = true; }
  /// For optimizers that leave no other trace, such as `p.data -= ...`.
  void note_cleared() noexcept { cleared_ = true; }
  [[nodiscard]] bool updated_without_clearing() const noexcept {
    return had_result_ && updated_ && !cleared_;
  }

  /// After a step with no result, ranks need not agree on whether to run their optimizers.
  [[nodiscard]] std::uint64_t tag() const noexcept {
    if (!had_result_) return 0;
    if (updated_) return 1;
    return cleared_ ? 2 : 0;
  }

  void end_step(bool with_result) noexcept {
    had_result_ = with_result;
    updated_ = cleared_ = false;
  }

 private:
  bool had_result_ = false;
  bool updated_ = false;
  bool cleared_ = false;
};

}  // namespace gradsync::detail::autograd
