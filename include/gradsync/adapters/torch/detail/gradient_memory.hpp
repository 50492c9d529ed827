#pragma once

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/variable.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "gradsync/adapters/torch/detail/kept_gradient.hpp"
#include "gradsync/adapters/torch/detail/pass.hpp"

namespace gradsync::detail::autograd {

/// Whether anything but one reference to the tensor can reach its memory.
inline bool is_held_elsewhere(const at::Tensor& tensor, std::size_t storage_references = 1) {
  return !torch::autograd::impl::is_tensor_stealable(tensor) ||
         (tensor.has_storage() && tensor.storage().use_count() > storage_references);
}

/// One parameter's gradient inside the reducer, seen as a tensor: it hands tensors to the reducer,
/// opens its slot, and keeps a view of its memory.
class GradientMemory {
 public:
  GradientMemory(Pass& pass, ParamId id, const at::Tensor& parameter)
      : pass_(&pass),
        id_(id),
        type_(parameter.grad_dtype().value_or(parameter.scalar_type())),
        sum_type_(type_),
        layout_(parameter) {
    if (pass.mode == GradientMode::main_grad && floating_type(type_) != DType::f64) {
      sum_type_ = c10::isComplexType(type_) ? at::kComplexFloat : at::kFloat;
    }
  }

  /// What the reducer is told of the parameter.
  [[nodiscard]] Parameter describe(const std::string& name, const at::Tensor& parameter) const {
    Shape shape(parameter.sizes().begin(), parameter.sizes().end());
    if (c10::isComplexType(type_)) shape.push_back(2);
    return {.name = name + layout_.order_text(),
            .shape = std::move(shape),
            .dtype = floating_type(type_).value_or(DType::u8),
            .memory = memory_of(pass_->device),
            .frozen = !parameter.requires_grad()};
  }

  [[nodiscard]] Pass& pass() const noexcept { return *pass_; }
  [[nodiscard]] ParamId id() const noexcept { return id_; }
  [[nodiscard]] const Layout& layout() const noexcept { return layout_; }
  /// Undefined while the memory's address is not known.
  [[nodiscard]] const at::Tensor& view() const noexcept { return view_; }
  /// Whether the reducer has a gradient for the parameter.
  [[nodiscard]] bool held() const noexcept { return held_; }
  [[nodiscard]] bool launched() const { return pass_->reducer->launched(id_); }

  /// `tensor.data = other` and the like can point our own tensor elsewhere.
  [[nodiscard]] bool is_view(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.is_same(view_) && tensor.const_data_ptr() == address_ &&
           tensor.scalar_type() == sum_type_ && layout_.describes(tensor);
  }

  /// Zeros in the type of the sum, which belong to nobody.
  [[nodiscard]] at::Tensor zeros() const { return layout_.empty(options(sum_type_)).zero_(); }

  /// The values in the parameter's layout, and outside the reducer's memory for it.
  [[nodiscard]] at::Tensor packed(const at::Tensor& grad) const {
    const at::ScalarType type = grad.scalar_type() == sum_type_ ? sum_type_ : type_;
    if (layout_.describes(grad) && grad.scalar_type() == type && grad.device() == pass_->device &&
        !is_subclass(grad) && (address_ == nullptr || grad.storage().data() != address_)) {
      return grad;
    }
    const c10::NoGradGuard no_graph;
    return layout_.empty(options(type))
        .copy_(grad.layout() == at::kStrided ? grad : grad.to_dense());
  }

  /// Hands over a contribution. Given what autograd accumulated as `incoming`, a GPU may put the
  /// copy off. Returns whether it has, so that `view` does not show the contribution yet.
  bool add(const at::Tensor& grad, const at::Tensor* incoming = nullptr) {
    const at::Tensor values = packed(grad);
    const bool defer = incoming != nullptr && pass_->reduces && is_gpu(pass_->device) &&
                       is_unshared(values, *incoming);
    pass_->access->add_in_stream_order(id_, view_of(values), pass_->stream(),
                                       defer ? pass_->deferred.defer(id_, values) : nullptr);
    held_ = true;
    return defer;
  }

  /// Finds the memory's address, if the bucket has not left.
  void locate() {
    if (is_view(view_)) return;
    view_.reset();
    if (launched()) return;
    open_slot();
    drop_slot();
  }

  /// For before a pass. In the pass, malloc would cut the view's small objects out of the block of
  /// a gradient that was just freed. The next gradient would not fit there, and the heap would grow
  /// by the size of them all.
  void locate_for_the_first_time() {
    if (!std::exchange(was_located_, true)) locate();
  }

  /// Lets `view` be written to. Returns whether it holds nothing yet.
  bool open_slot() {
    const Slot& slot = slot_.emplace(pass_->reducer->slot(id_, pass_->stream()));
    attach(slot.view());
    return slot.overwrite();
  }
  [[nodiscard]] bool has_slot() const noexcept { return slot_.has_value(); }
  void drop_slot() noexcept { slot_.reset(); }

  /// Makes `total` the content of the open slot.
  void fill_slot(const at::Tensor& total) {
    if (!slot_ || is_view(total)) return;
    const c10::NoGradGuard no_graph;
    const at::Tensor values = packed(total);
    attach(slot_->view());
    view_.copy_(values);
  }

  void commit_slot() {
    if (slot_) slot_->commit();
    drop_slot();
    held_ = true;
  }

  /// Makes the reducer drop the gradient.
  void clear() {
    if (std::exchange(held_, false)) pass_->reducer->clear(id_, pass_->stream());
  }

  /// The reducer has dropped the gradient, or is about to.
  void note_dropped() noexcept {
    drop_slot();
    held_ = false;
  }

  /// For a time when `view` is not the user's gradient: whether the user still holds an earlier one
  /// in this memory. If so, no view of it may be shown, and a step moves the holder aside.
  bool is_kept() {
    const bool only_ours =
        view_.defined() && view_.has_storage() &&
        view_.storage().unsafeGetStorageImpl() == storage_.unsafeGetStorageImpl() &&
        !is_held_elsewhere(view_, 2);
    if (storage_ && !only_ours) {
      if (!kept_) kept_ = std::make_unique<KeptGradient>();
      if (!kept_->exists()) kept_->watch(storage_, address_, owner_);
      view_.reset();
      storage_ = {};
      owner_.reset();
    }
    if (kept_ && !kept_->exists()) kept_.reset();
    if (!kept_ || !pass_->reduces) return kept_ != nullptr;
    kept_->move_aside();
    pass_->any_aside = true;
    release();
    return true;
  }

  /// After a step whose result has been copied out.
  void restore_kept() {
    if (!kept_ || !kept_->is_aside()) return;
    kept_->move_back();
    release();
    if (view_.defined() && kept_->address() != address_) kept_.reset();  // the reducer has moved
  }

  /// After a step: points `view` at the result. Returns whether there is one.
  bool take_result() {
    held_ = pass_->reducer->has_gradient(id_);
    if (held_) {
      attach(result());
    } else {
      view_.reset();  // the memory may move before it is next used
    }
    return held_;
  }

 private:
  /// All of the gradient's memory, even if only this rank's shard of it is valid.
  [[nodiscard]] View result() const {
    View memory = pass_->reducer->gradient(id_);
    if (!pass_->sharded) return memory;
    const std::size_t offset = pass_->reducer->shard(id_).offset * size_of(memory.dtype);
    memory.data = static_cast<std::byte*>(memory.data) - offset;
    memory.count = pass_->reducer->parameters()[id_].count();
    return memory;
  }

  /// Like `clear`, and orders the reducer's next use of the memory after our own.
  void release() {
    held_ = false;
    pass_->reducer->clear(id_, pass_->stream());
  }

  void attach(View memory) {
    if (memory.count == 0) memory.data = nullptr;
    if (memory.data == address_ && is_view(view_)) return;
    address_ = memory.data;
    owner_ = pass_->reducer->storage(id_);
    view_ = layout_.over(memory, owner_, options(sum_type_));
    storage_ = address_ == nullptr ? c10::Storage() : view_.storage();
  }

  [[nodiscard]] at::TensorOptions options(at::ScalarType type) const {
    return at::TensorOptions(type).device(pass_->device);
  }

  Pass* pass_;
  ParamId id_;
  at::Tensor view_;
  c10::Storage storage_;  ///< Of the last view, wherever the user has pointed that since.
  void* address_ = nullptr;
  Owner owner_;
  std::unique_ptr<KeptGradient> kept_;
  at::ScalarType type_;
  at::ScalarType sum_type_;
  bool held_ = false;
  bool was_located_ = false;
  Layout layout_;
  std::optional<Slot> slot_;
};

}  // namespace gradsync::detail::autograd
