#pragma once

#include <cstdint>
#include <utility>

#include "gradsync/adapters/torch/detail/gradient.hpp"

namespace gradsync::detail::autograd {

/// A gradient that is summed in the reducer's fp32 memory, which the user sees as `main_grad` and
/// which fused kernels may add to. `.grad` stays empty.
class MainGrad final : public Gradient {
 public:
  MainGrad(Pass& pass, ParamId id, at::Tensor parameter)
      : memory_(pass, id, parameter), parameter_(std::move(parameter)) {}

  [[nodiscard]] GradientMemory& memory() noexcept override { return memory_; }
  [[nodiscard]] bool lent() const noexcept override { return lent_; }
  [[nodiscard]] bool lent_for_good() const noexcept override { return for_good_; }

  [[nodiscard]] at::Tensor shown() const override {
    if (inherited_.defined()) return inherited_;
    if (unsent_ == Unsent::in_side) return side_;
    return memory_.held() ? memory_.view() : at::Tensor();
  }

  /// Memory for a kernel to add to. Its bucket waits until the parameter's next accumulation.
  at::Tensor lend() {
    lent_ = true;
    if (memory_.launched()) return side();
    if (!memory_.has_slot() && memory_.open_slot()) memory_.view().zero_();
    return memory_.view();
  }

  /// Like `lend`, for a forward pass that may keep the tensor. Nobody can tell when that is last
  /// written to, so from now on its bucket waits for the end of each pass.
  at::Tensor lend_for_good() {
    for_good_ = true;
    at::Tensor memory = lend();
    take_back();
    return memory;
  }

  /// Before the first pass, which adds to it: the uncleared sum of the reducer that this replaces.
  void inherit(at::Tensor sum) { inherited_ = std::move(sum); }

  void begin_pass() override {
    if (const at::Tensor sum = std::exchange(inherited_, {}); sum.defined()) {
      memory_.locate();
      memory_.add(sum);
    }
    // Beside a step's result, `.grad` is a copy of it for an optimizer. Otherwise it is new.
    if (std::exchange(has_result_, false)) parameter_.mutable_grad().reset();
    if (for_good_) (void)lend();
  }

  bool before_accumulation(const at::Tensor& /*incoming*/, bool /*hooked*/) override {
    return false;
  }

  void after_accumulation(const at::Tensor& incoming, bool added) override {
    const at::Tensor grad = std::exchange(parameter_.mutable_grad(), {});
    const bool has_part = grad.defined() && !added;
    const c10::NoGradGuard no_graph;
    if (memory_.has_slot()) {
      // A bucket that has had to leave in spite of the slot is in flight, and its step is lost.
      if (has_part && !memory_.launched()) memory_.view().add_(memory_.packed(grad));
      if (has_part || added) unsent_ = Unsent::in_slot;
      if (!for_good_) take_back();
    } else if (side_.defined() || memory_.launched()) {
      if (has_part) side().add_(memory_.packed(grad));
      if (has_part || added) unsent_ = Unsent::in_side;
      lent_ = for_good_;
      if (memory_.pass().reduces && !for_good_) send_side();
    } else if (has_part) {
      memory_.locate();
      memory_.add(grad, &incoming);
    }
  }

  void end_pass(bool threw) override {
    if (!threw && parameter_.mutable_grad().defined()) after_accumulation({}, false);
    take_back();
    if (!threw && memory_.pass().reduces) send_side();
  }

  void publish() override {
    has_result_ = memory_.take_result();
    if (!has_result_) discard();
  }

  void discard() override {
    memory_.note_dropped();
    inherited_.reset();
    side_.reset();
    parameter_.mutable_grad().reset();
    has_result_ = false;
    unsent_ = Unsent::none;
    lent_ = false;
  }

 private:
  /// Where there are contributions that the reducer has not been told of.
  enum class Unsent : std::uint8_t { none, in_slot, in_side };

  at::Tensor& side() {
    if (!side_.defined()) side_ = memory_.zeros();
    return side_;
  }

  void send_side() {
    const at::Tensor sum = std::exchange(side_, {});
    if (unsent_ != Unsent::in_side) return;
    unsent_ = Unsent::none;
    memory_.add(sum);
  }

  void take_back() {
    if (unsent_ == Unsent::in_slot) {
      unsent_ = Unsent::none;
      memory_.commit_slot();
    }
    memory_.drop_slot();
    lent_ = false;
  }

  GradientMemory memory_;
  at::Tensor parameter_;
  at::Tensor inherited_;
  at::Tensor side_;  ///< Stands in for the reducer's memory once the bucket has left.
  Unsent unsent_ = Unsent::none;
  bool lent_ = false;
  bool for_good_ = false;
  bool has_result_ = false;
};

}  // namespace gradsync::detail::autograd
