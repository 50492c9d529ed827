#pragma once

#include <ATen/MemoryOverlap.h>

#include <cstdint>
#include <utility>

#include "gradsync/adapters/torch/detail/gradient.hpp"

namespace gradsync::detail::autograd {

/// A gradient that the user sees in `.grad`. Between passes `.grad` is the truth, whatever the user
/// has done to it. It is a view of the reducer's memory, unless the user could tell the difference
/// from an ordinary tensor: then the result of that pass is copied into one.
class GradAttribute final : public Gradient {
 public:
  GradAttribute(Pass& pass, ParamId id, at::Tensor parameter)
      : memory_(pass, id, parameter), parameter_(std::move(parameter)) {}

  [[nodiscard]] GradientMemory& memory() noexcept override { return memory_; }
  [[nodiscard]] at::Tensor shown() const override { return grad(); }

  void begin_pass() override {
    const Pass& pass = memory_.pass();
    copies_ = pass.mode == GradientMode::copy || pass.creates_graph ||
              !memory_.layout().describes_gradient_of(parameter_);
    if (copies_ && memory_.is_view(grad())) grad() = memory_.packed(grad());
    if (!memory_.is_view(grad())) {
      memory_.clear();
      // The user expects the result in a tensor that was assigned, such as a part of a flat one.
      copies_ =
          copies_ || (grad().defined() && (grad().requires_grad() || is_held_elsewhere(grad())));
      copies_ = memory_.is_kept() || copies_;
      if (is_view_mode() && pass.device.is_cpu() && parameter_.requires_grad())
        memory_.locate_for_the_first_time();
    }
    if (grad().defined() && !memory_.held() && takes_gradients()) hand_over(nullptr);
    remember();
  }

  void sit_out() override {
    memory_.clear();
    copies_ = memory_.is_kept() || memory_.pass().mode == GradientMode::copy;
  }

  // Even an accumulation of no gradient counts: a function may have added to `.grad` itself, and
  // the user's hooks run.
  bool before_accumulation(const at::Tensor& incoming, bool hooked) override {
    copies_ = copies_ || c10::GradMode::is_enabled();  // a nested pass may create a graph too
    if (!memory_.held()) return !hooked && intercept(incoming);
    if (memory_.launched()) {
      begin_late();
    } else if (hooked && memory_.pass().ordered && memory_.pass().reduces) {
      // A collective in the user's hook may make the bucket leave, so autograd adds outside it.
      memory_.clear();
      if (memory_.is_view(grad())) grad() = memory_.packed(grad());
    } else {
      begin_in_slot();
    }
    return false;
  }

  void after_accumulation(const at::Tensor& incoming, bool /*added*/) override {
    if (accumulation_ == Accumulation::in_slot) {
      end_in_slot();
    } else if (accumulation_ == Accumulation::late) {
      end_late();
    } else if (!memory_.held() && grad().defined() && takes_gradients()) {
      hand_over(&incoming);
    }
    remember();
  }

  /// Autograd's tensor can be freed now.
  void note_copied() override {
    if (!is_view_mode() || !memory_.held() || was_written()) return;
    grad() = memory_.view();
    remember();
  }

  void end_pass(bool threw) override {
    if (threw && accumulation_ == Accumulation::in_slot && is_view_mode()) end_in_slot();
    memory_.drop_slot();
    accumulation_ = Accumulation::none;
    if (threw || !memory_.pass().reduces) return;
    if (memory_.held()) {
      note_race();
    } else if (grad().defined()) {
      hand_over(nullptr);
    }
  }

  void publish() override {
    if (!memory_.take_result()) return discard();
    if (is_view_mode()) {
      grad() = memory_.view();
      return;
    }
    const bool fits = grad().defined() && is_plain(grad()) &&
                      grad().sizes() == parameter_.sizes() &&
                      grad().scalar_type() == memory_.view().scalar_type() &&
                      at::has_internal_overlap(grad()) != at::MemOverlap::Yes &&
                      !grad()._is_zerotensor() && !grad().is_inference();
    if (!fits) grad() = Layout(parameter_).empty(memory_.view().options());
    // After `create_graph` it keeps this rank's graph, and has the mean's values.
    if (!memory_.is_view(grad())) grad().detach().copy_(memory_.view());
    if (memory_.pass().mode == GradientMode::copy) memory_.note_dropped();
  }

  void discard() override {
    memory_.note_dropped();
    accumulation_ = Accumulation::none;
    early_.reset();
    grad().reset();
  }

 private:
  /// Where the accumulation that is running adds to a gradient that the reducer holds.
  enum class Accumulation : std::uint8_t {
    none,
    in_slot,  ///< In the reducer's memory, whose bucket waits for it.
    late,     ///< In a new tensor, since the bucket is in flight.
  };

  [[nodiscard]] at::Tensor& grad() const { return parameter_.mutable_grad(); }
  [[nodiscard]] bool is_view_mode() const noexcept { return !copies_; }

  /// While accumulating, autograd keeps what the reducer has no memory for, or need not have yet.
  [[nodiscard]] bool takes_gradients() const {
    return memory_.pass().reduces || (is_view_mode() && !memory_.launched());
  }

  /// Takes a first gradient straight from the engine, if it can, which spares autograd's own work.
  /// On a GPU only autograd knows whether the tensor may be kept.
  bool intercept(const at::Tensor& incoming) {
    if (grad().defined() || !memory_.view().defined() || !is_view_mode() ||
        !memory_.pass().device.is_cpu() || !incoming.defined() || !parameter_.requires_grad() ||
        !takes_gradients()) {
      return false;
    }
    memory_.add(incoming);
    grad() = memory_.view();
    return true;
  }

  /// Gives the reducer `.grad`, which is the whole gradient so far.
  void hand_over(const at::Tensor* incoming) {
    if (!is_view_mode()) return (void)memory_.add(grad(), incoming);
    const at::Tensor values = memory_.packed(grad());
    memory_.locate();
    // Dropping autograd's tensor at once gives the allocator back memory that is still in the
    // cache.
    if (!memory_.add(values, incoming)) grad() = memory_.view();
  }

  void begin_in_slot() {
    const bool written = was_written();
    memory_.open_slot();
    if (is_view_mode() && !written) grad() = memory_.view();
    accumulation_ = Accumulation::in_slot;
  }

  /// `.grad` is our view, unless a hook or `create_graph` has replaced it.
  void end_in_slot() {
    accumulation_ = Accumulation::none;
    if (!grad().defined()) {
      memory_.drop_slot();
      return memory_.clear();
    }
    memory_.fill_slot(grad());
    memory_.commit_slot();
    if (is_view_mode()) grad() = memory_.view();
  }

  void begin_late() {
    note_race();
    if (!is_view_mode()) early_ = grad();
    grad().reset();
    accumulation_ = Accumulation::late;
  }

  /// `.grad` has only the late part, and gets back what it showed before.
  void end_late() {
    accumulation_ = Accumulation::none;
    if (grad().defined()) memory_.add(grad());
    if (is_view_mode()) {
      grad() = memory_.view();
    } else if (const at::Tensor early = std::exchange(early_, {}); early.defined()) {
      grad() = grad().defined() ? with_late_part(early) : early;
    }
  }

  /// In the same tensor where autograd would have kept that.
  [[nodiscard]] at::Tensor with_late_part(const at::Tensor& early) const {
    if (early.requires_grad() || grad().requires_grad()) return early.to_dense().add(grad());
    return memory_.packed(early).add_(memory_.packed(grad()));
  }

  void note_race() {
    if (was_written()) memory_.pass().raced = memory_.id();
  }

  void remember() {
    seen_ = grad().unsafeGetTensorImpl();
    if (grad().defined()) seen_version_ = version_of(grad());
  }

  /// Whether something other than autograd's accumulation has replaced `.grad` or written to it.
  [[nodiscard]] bool was_written() const {
    const at::Tensor& now = grad();
    if (now.unsafeGetTensorImpl() != seen_) return true;
    if (!now.defined() || version_of(now) == seen_version_) return false;
    // Autograd may give several parameters the slices of one tensor, which share its version.
    return !now.has_storage() || now.storage().nbytes() == now.nbytes();
  }

  GradientMemory memory_;
  at::Tensor parameter_;
  const void* seen_ = nullptr;  ///< Which tensor `.grad` was when we last saw it.
  std::int64_t seen_version_ = 0;
  Accumulation accumulation_ = Accumulation::none;
  bool copies_ = false;  ///< In this pass `.grad` is an ordinary tensor.
  at::Tensor early_;     ///< If so: `.grad` from before a late accumulation.
};

}  // namespace gradsync::detail::autograd
