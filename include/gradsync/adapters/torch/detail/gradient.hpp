#pragma once

#include <c10/core/GradMode.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "gradsync/adapters/torch/detail/pass.hpp"
#include "gradsync/adapters/torch/detail/prefetch.hpp"

namespace gradsync::detail::autograd {

/// Keeps one parameter's `.grad` and the reducer's sum for it in step. Between passes `.grad` is
/// the truth, whatever the user has done to it.
class Gradient {
 public:
  Gradient(Pass& pass, ParamId id, at::Tensor parameter)
      : pass_(&pass), id_(id), parameter_(std::move(parameter)), layout_(parameter_) {
    type_ = parameter_.grad_dtype().value_or(parameter_.scalar_type());
    if (pass.place == Place::main_grad && floating_type(type_) != DType::f64) {
      sum_type_ = c10::isComplexType(type_) ? at::kComplexFloat : at::kFloat;
    } else {
      sum_type_ = type_;
    }
  }

  /// What the reducer is told of this parameter.
  [[nodiscard]] Parameter describe(const std::string& name) const {
    Shape shape(parameter_.sizes().begin(), parameter_.sizes().end());
    if (c10::isComplexType(type_)) shape.push_back(2);
    return {.name = name + layout_.order_text(),
            .shape = std::move(shape),
            .dtype = floating_type(type_).value_or(DType::u8),
            .memory = memory_of(pass_->device),
            .frozen = !parameter_.requires_grad()};
  }

  /// The tensor in which the user sees the gradient, if there is one.
  [[nodiscard]] at::Tensor shown() const {
    return pass_->place == Place::main_grad ? main_grad() : parameter_.mutable_grad();
  }

  // Before a pass

  /// Makes the reducer hold what `.grad` holds.
  void reconcile() {
    at::Tensor& grad = parameter_.mutable_grad();
    if (pass_->place == Place::main_grad) {
      grad.reset();  // at most a copy that was made for an optimizer
      if (pinned_) (void)lend();
    } else {
      if (held_ && !is_view(grad)) forget();
      if (grad.defined() && !held_ && takes_gradients()) hand_over(grad, false);
    }
    remember(grad);
  }

  // Around one accumulation

  /// Takes a first gradient straight from the engine, if it can, which spares autograd's own work.
  /// On a GPU only autograd knows whether the tensor may be kept.
  [[nodiscard]] bool intercept(const at::Tensor& incoming) {
    at::Tensor& grad = parameter_.mutable_grad();
    if (held_ || grad.defined() || !view_.defined() || pass_->place != Place::view ||
        !pass_->device.is_cpu() || !incoming.defined() || !parameter_.requires_grad() ||
        !takes_gradients()) {
      return false;
    }
    add(incoming, false);
    grad = view_;
    return true;
  }

  /// Even an accumulation of no gradient counts: a function may have added to `.grad` itself, and
  /// the user's hooks run.
  void before() {
    if (!held_ || pass_->place == Place::main_grad) return;
    at::Tensor& grad = parameter_.mutable_grad();
    const bool written = was_written(grad);
    if (!pass_->reducer->launched(id_)) {
      open_slot();
      if (pass_->place == Place::view && !written) grad = view_;
      return;
    }
    // The bucket is in flight, so autograd must not add to it.
    raced_ |= written;
    if (pass_->place == Place::copy) side_ = grad;
    grad.reset();
    late_ = true;
  }

  /// `added_in_place` says that a kernel has put its part into what `lend` returned.
  void after(bool added_in_place) {
    at::Tensor& grad = parameter_.mutable_grad();
    if (pass_->place == Place::main_grad) {
      after_for_main_grad(std::exchange(grad, {}), added_in_place);
    } else if (slot_) {
      close_slot(grad);
    } else if (std::exchange(late_, false)) {
      hand_over_late(grad);
    } else if (!held_ && grad.defined() && takes_gradients()) {
      hand_over(grad, pass_->reduces);
    }
    remember(grad);
  }

  /// The reducer has queued the copy that it had put off, so autograd's tensor can be freed.
  void note_copied() {
    at::Tensor& grad = parameter_.mutable_grad();
    if (pass_->place != Place::view || !held_ || was_written(grad)) return;
    remember(grad = view_);
  }

  // After a pass

  /// Hands over what no accumulation announced. False if `.grad` was written to or replaced at a
  /// time when it may have been in flight.
  [[nodiscard]] bool collect() {
    at::Tensor& grad = parameter_.mutable_grad();
    if (pass_->place == Place::main_grad && grad.defined()) after(false);
    take_back();
    if (!pass_->reduces) return true;
    send_side();
    if (held_) return !raced_ && !was_written(grad);
    if (grad.defined()) hand_over(grad, false);
    return true;
  }

  /// After an accumulating pass that threw: keeps what autograd has added, as PyTorch does.
  void interrupt() {
    if (slot_ && pass_->place == Place::view) close_slot(parameter_.mutable_grad());
    take_back();
  }

  /// The reducer has dropped this gradient, or is about to.
  void discard() {
    slot_.reset();
    side_.reset();
    parameter_.mutable_grad().reset();
    held_ = late_ = raced_ = lent_ = slot_filled_ = side_filled_ = false;
  }

  /// Shows the result of a step.
  void publish() {
    if (!pass_->reducer->has_gradient(id_)) {
      discard();
      view_.reset();  // the memory may move before it is next used
      return;
    }
    attach(pass_->reducer->gradient(id_));
    held_ = pass_->place != Place::copy;
    at::Tensor& grad = parameter_.mutable_grad();
    if (pass_->place == Place::view) {
      grad = view_;
    } else if (pass_->place == Place::copy) {
      const bool fits = grad.defined() && !grad.requires_grad() && layout_.describes(grad);
      if (!fits) grad = layout_.empty(view_.options());
      grad.copy_(view_);
    }
  }

  // The main grad

  /// The sum so far, if there is one.
  [[nodiscard]] at::Tensor main_grad() const {
    if (side_filled_) return side_;
    return held_ ? view_ : at::Tensor();
  }

  /// Memory for a kernel to add to. Its bucket stays until the parameter's next accumulation.
  at::Tensor lend() {
    lent_ = true;
    if (pass_->reducer->launched(id_)) return side();
    if (!slot_) {
      open_slot();
      if (slot_->overwrite()) view_.zero_();
    }
    return view_;
  }

  /// Like `lend`, for a forward pass that may keep the tensor. Nobody can tell when that is last
  /// written to, so from now on its bucket stays until the end of each pass.
  at::Tensor pin() {
    pinned_ = true;
    at::Tensor memory = lend();
    take_back();
    return memory;
  }

  /// Zeros like the main grad, which belong to nobody.
  [[nodiscard]] at::Tensor spare() const { return layout_.empty(options(sum_type_)).zero_(); }

  [[nodiscard]] bool lent() const noexcept { return lent_; }

  /// Drops the gradient between passes.
  void clear() {
    if (held_) forget();
    discard();
  }

  void prefetch(Level level) const { autograd::prefetch(view_, level); }

  [[nodiscard]] ParamId id() const noexcept { return id_; }

 private:
  /// While accumulating, autograd keeps what the reducer has no memory for, or need not have yet.
  [[nodiscard]] bool takes_gradients() const {
    if (pass_->reduces) return true;
    return pass_->place == Place::view && !pass_->reducer->launched(id_);
  }

  /// `tensor.data = other` and the like can point our own tensor elsewhere.
  [[nodiscard]] bool is_view(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.is_same(view_) && tensor.const_data_ptr() == address_ &&
           tensor.scalar_type() == sum_type_ && layout_.describes(tensor);
  }

  void remember(const at::Tensor& grad) {
    seen_ = grad.unsafeGetTensorImpl();
    if (grad.defined()) version_ = version_of(grad);
  }

  /// Whether something other than autograd's accumulation has replaced `.grad` or written to it.
  [[nodiscard]] bool was_written(const at::Tensor& grad) const {
    if (grad.unsafeGetTensorImpl() != seen_) return true;
    if (!grad.defined() || version_of(grad) == version_) return false;
    // Autograd may give several parameters the slices of one tensor, which share its version.
    return !grad.has_storage() || grad.storage().nbytes() == grad.nbytes();
  }

  void attach(View memory) {
    if (memory.count == 0) memory.data = nullptr;
    if (memory.data == address_ && is_view(view_)) return;
    address_ = memory.data;
    view_ = layout_.over(memory, pass_->reducer->storage(id_), options(sum_type_));
  }

  [[nodiscard]] at::TensorOptions options(at::ScalarType type) const {
    return at::TensorOptions(type).device(pass_->device);
  }

  void forget() {
    pass_->reducer->clear(id_, pass_->stream());
    held_ = false;
  }

  void open_slot() {
    slot_.emplace(pass_->reducer->slot(id_, pass_->stream()));
    attach(slot_->view());
  }

  /// `total` is what `.grad` has become: our view, unless a hook or `create_graph` replaced it.
  void close_slot(at::Tensor& total) {
    if (!total.defined()) {
      slot_.reset();
      forget();
      return;
    }
    if (!is_view(total)) {
      const c10::NoGradGuard no_graph;
      const at::Tensor values = packed(total);
      attach(slot_->view());
      view_.copy_(values);
    }
    commit();
    if (pass_->place == Place::view) total = view_;
  }

  void commit() {
    slot_->commit();
    slot_.reset();
    held_ = true;
  }

  /// The values in the parameter's layout, and outside the reducer's memory for it.
  [[nodiscard]] at::Tensor packed(const at::Tensor& grad) const {
    const at::ScalarType type = grad.scalar_type() == sum_type_ ? sum_type_ : type_;
    if (layout_.describes(grad) && grad.scalar_type() == type && grad.device() == pass_->device &&
        (address_ == nullptr || grad.storage().data() != address_)) {
      return grad;
    }
    const c10::NoGradGuard no_graph;
    return layout_.empty(options(type))
        .copy_(grad.layout() == at::kStrided ? grad : grad.to_dense());
  }

  /// Returns whether the copy was put off, so that the reducer's memory does not show it yet.
  bool add(const at::Tensor& grad, bool may_defer) {
    const at::Tensor values = packed(grad);
    const bool defer = may_defer && is_gpu(pass_->device);
    Access::step(*pass_->reducer)
        .add(id_, view_of(values), pass_->stream(),
             defer ? pass_->deferred.defer(id_, values) : nullptr, Release::in_stream_order);
    held_ = true;
    return defer;
  }

  void hand_over(at::Tensor& grad, bool may_defer) {
    if (pass_->place == Place::copy) {
      add(grad, may_defer);
    } else {
      const at::Tensor values = packed(grad);
      locate();
      // Letting go at once gives the allocator back memory that is still in the cache.
      if (!add(values, may_defer)) grad = view_;
    }
  }

  /// `grad` has only the late part, and gets back what it showed before.
  void hand_over_late(at::Tensor& grad) {
    if (grad.defined()) add(grad, false);
    if (pass_->place == Place::view) {
      grad = view_;
    } else if (const at::Tensor early = std::exchange(side_, {}); early.defined()) {
      const c10::NoGradGuard no_graph;
      grad = grad.defined() ? packed(early).add(packed(grad)) : early;
    }
  }

  void locate() {
    if (is_view(view_)) return;
    view_.reset();
    if (pass_->reducer->launched(id_)) return;
    open_slot();
    slot_.reset();
  }

  at::Tensor& side() {
    if (!side_.defined()) side_ = spare();
    return side_;
  }

  void after_for_main_grad(const at::Tensor& grad, bool added_in_place) {
    const bool has_part = grad.defined() && !added_in_place;
    const c10::NoGradGuard no_graph;
    if (slot_) {
      if (has_part) view_.add_(packed(grad));
      slot_filled_ |= has_part || added_in_place;
      if (!pinned_) take_back();
    } else if (side_.defined() || pass_->reducer->launched(id_)) {
      if (has_part) side().add_(packed(grad));
      side_filled_ |= has_part || added_in_place;
      lent_ = pinned_;
      if (pass_->reduces && !pinned_) send_side();
    } else if (has_part) {
      locate();
      add(grad, pass_->reduces);
    }
  }

  void send_side() {
    const at::Tensor sum = std::exchange(side_, {});
    if (std::exchange(side_filled_, false)) add(sum, false);
  }

  void take_back() {
    if (std::exchange(slot_filled_, false)) commit();
    slot_.reset();
    lent_ = late_ = false;
  }

  Pass* pass_;
  ParamId id_;
  at::Tensor parameter_;
  at::Tensor view_;
  const void* address_ = nullptr;
  const void* seen_ = nullptr;  ///< Which tensor `.grad` was when we last saw it, and its version.
  std::int64_t version_ = 0;
  at::ScalarType type_;
  at::ScalarType sum_type_;
  bool held_ = false;   ///< The reducer has something for this parameter.
  bool late_ = false;   ///< The accumulation that is going on has missed the bucket.
  bool raced_ = false;  ///< The view was written to, perhaps after its launch.
  bool lent_ = false;
  bool pinned_ = false;
  bool slot_filled_ = false;
  bool side_filled_ = false;
  Layout layout_;
  std::optional<Slot> slot_;
  /// A main grad for which the reducer has no room just now, or a copy that a late part stands in
  /// for.
  at::Tensor side_;
};

}  // namespace gradsync::detail::autograd
