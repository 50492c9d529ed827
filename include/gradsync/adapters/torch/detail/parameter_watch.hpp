#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>

#include "gradsync/adapters/torch/detail/hooks.hpp"
#include "gradsync/adapters/torch/detail/prefetch.hpp"
#include "gradsync/adapters/torch/detail/tensor.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync::detail::autograd {

/// A parameter as the caller lists it.
struct NamedParameter {
  std::string name;
  at::Tensor tensor;
  bool sparse = false;  ///< Its gradient is row-sparse, and stays so.
};

/// Notices what the user has done to a parameter since it was attached.
class ParameterWatch {
 public:
  ParameterWatch(const NamedParameter& member, NodePointer accumulator)
      : tensor_(member.tensor),
        accumulator_(std::move(accumulator)),
        sizes_(accumulator_ ? tensor_.sizes() : at::IntArrayRef()),
        name_(member.name) {}

  [[nodiscard]] const at::Tensor& tensor() const noexcept { return tensor_; }
  [[nodiscard]] const std::string& name() const noexcept { return name_; }
  /// Null for a parameter that can never be trained here.
  [[nodiscard]] const NodePointer& accumulator() const noexcept { return accumulator_; }

  /// Looks at the parameter again. PyTorch gives it a new accumulator whenever its dtype or device
  /// changes, also if that is undone. Returns whether it has taken such a one, which needs hooks.
  bool refresh() {
    if (values_ != nullptr && tensor_.const_data_ptr() != values_) {
      refuse(
          "was given other memory, so check_replicas_every cannot read it. Copy into it instead.");
    }
    fits_ = accumulator_ && tensor_.scalar_type() == type_ && tensor_.device() == device_ &&
            tensor_.sizes() == at::IntArrayRef(sizes_);
    if (!fits_ || !tensor_.requires_grad() || !tensor_.is_leaf() ||
        torch::autograd::impl::try_get_grad_accumulator(tensor_) == accumulator_) {
      return false;
    }
    accumulator_ = accumulator_of(tensor_);
    return true;
  }

  /// As of `refresh`: whether the reducer can take its gradient.
  [[nodiscard]] bool fits() const noexcept { return fits_; }

  /// Throws if it has a gradient that the reducer cannot take.
  void require_no_stray_gradient() const {
    if (!fits_ && tensor_.requires_grad() && tensor_.mutable_grad().defined()) refuse_gradient();
  }

  [[noreturn]] void refuse_gradient() const {
    if (!accumulator_) {
      refuse(
          "needs a gradient, but only dense floating-point parameters can have one, and the input "
          "module must be on the same type of devices. Freeze it, or put it on the ignore list.");
    }
    refuse(
        "has changed its device, dtype or shape since the module was wrapped. Convert the module "
        "first, or wrap it again.");
  }

  /// The address of its values, which must not change from now on. Null if they are not
  /// dense in memory, or have another type than the gradient.
  void* lock_address() {
    const bool same_type =
        tensor_.grad_dtype().value_or(tensor_.scalar_type()) == tensor_.scalar_type();
    if (same_type && is_plain(tensor_) && Layout(tensor_).describes(tensor_))
      values_ = view_of(tensor_).data;
    return values_;
  }

  /// Whether its values were written to since the last call.
  bool was_updated() {
    const std::int64_t version = version_of(tensor_);
    return std::exchange(version_, version) != version;
  }

  /// Once a step: passes `requires_grad` on to the reducer. Freezing moves memory, so it waits a
  /// few steps, in case the parameter is only being switched off and on.
  void follow_freezing(ReducerBase& reducer, ParamId id) {
    const bool before = steps_frozen_ == patience;
    steps_frozen_ = tensor_.requires_grad() ? 0 : std::min(steps_frozen_ + 1, patience);
    if (before != (steps_frozen_ == patience)) reducer.set_frozen(id, !before);
  }

  void prefetch(Level level) const {
    if (!accumulator_) return;
    autograd::prefetch(tensor_, level);
    if (level == Level::objects) return autograd::prefetch(accumulator_.get());
    autograd::prefetch(torch::autograd::impl::get_autograd_meta(tensor_));
    autograd::prefetch(accumulator_->pre_hooks().data());
    autograd::prefetch(accumulator_->post_hooks().data());
  }

  [[noreturn]] void refuse(const char* what) const {
    throw UsageError(cat(quote(name_), " ", what), {.parameters = {name_}});
  }

 private:
  static constexpr int patience = 4;

  at::Tensor tensor_;
  NodePointer accumulator_;
  void* values_ = nullptr;
  std::int64_t version_ = 0;
  int steps_frozen_ = tensor_.requires_grad() ? 0 : patience;
  at::ScalarType type_ = tensor_.scalar_type();
  at::Device device_ = tensor_.device();
  bool fits_ = static_cast<bool>(accumulator_);
  at::DimVector sizes_;
  std::string name_;
};

}  // namespace gradsync::detail::autograd
