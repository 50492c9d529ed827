#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/grad_attribute.hpp"
#include "gradsync/adapters/torch/detail/main_grad.hpp"
#include "gradsync/adapters/torch/detail/module_state.hpp"
#include "gradsync/adapters/torch/detail/parameter_watch.hpp"

namespace gradsync::detail::autograd {

/// A module's parameters in the caller's order, each with its gradient, and the loops over all of
/// them.
class ParameterTable {
 public:
  struct Entry {
    ParameterWatch parameter;
    std::unique_ptr<Gradient> dense;  ///< Null if its gradient is sparse, or it can have none.
  };

  /// Sets `pass.device`. Throws `UsageError` for a parameter that cannot be trained here.
  ParameterTable(std::span<const NamedParameter> members, Pass& pass) : order_(members.size()) {
    if (members.empty()) throw UsageError("the module has no parameters to synchronise.");
    const auto trained = std::ranges::find_if(
        members, [](const NamedParameter& member) { return member.tensor.requires_grad(); });
    pass.device = (trained == members.end() ? members.front() : *trained).tensor.device();

    entries_.reserve(members.size());
    for (const NamedParameter& member : members) {
      const at::Tensor& tensor = member.tensor;
      const bool trainable = is_dense(tensor) && floating_type(tensor.scalar_type()) &&
                             tensor.device() == pass.device && tensor.is_leaf() &&
                             !tensor.is_inference();
      Entry& entry = entries_.emplace_back(
          Entry{{member, trainable ? accumulator_of(tensor) : NodePointer()}, nullptr});
      if (!trainable && tensor.requires_grad()) entry.parameter.refuse_gradient();
      if (!trainable) continue;
      if (member.sparse && pass.mode != GradientMode::main_grad) {
        tables_.push_back({member.name, tensor});
      } else {
        entry.dense = make_gradient(pass, described_.size(), tensor);
        described_.push_back(entry.dense->memory().describe(member.name, tensor));
        positions_.push_back(entries_.size() - 1);
      }
    }
  }

  [[nodiscard]] std::span<Entry> entries() noexcept { return entries_; }
  [[nodiscard]] std::span<const NamedTensor> tables() const noexcept { return tables_; }
  /// The reducer's parameters. It can be called once. With `with_values` they point at the tensors'
  /// memory, which must then stay where it is.
  [[nodiscard]] std::vector<Parameter> take_description(bool with_values) {
    for (ParamId id = 0; with_values && id < described_.size(); ++id) {
      described_[id].data = entries_[positions_[id]].parameter.lock_address();
    }
    return std::move(described_);
  }
  /// Where each of the reducer's parameters stands in the caller's list.
  [[nodiscard]] const std::vector<std::size_t>& positions() const noexcept { return positions_; }

  [[nodiscard]] Gradient& dense(ParamId id) noexcept { return *entries_[positions_[id]].dense; }

  /// Calls `visit(entry, index)` for each.
  template <class Visit>
  void sweep(Visit visit) {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      if (index % batch == 0) {
        prefetch(std::min(batch, entries_.size() - index),
                 [&](std::size_t i) { return index + i; });
      }
      visit(entries_[index], index);
    }
  }

  template <class Visit>
  void for_each_dense(Visit visit) {
    sweep([&](Entry& entry, std::size_t /*index*/) {
      if (entry.dense) visit(*entry.dense);
    });
  }

  void begin_pass() noexcept { arrivals_ = 0; }

  /// Notes an arrival, and prefetches the parameters that came next in the last pass.
  void arrive(std::size_t index) {
    if (arrivals_ == order_.size()) return;
    order_[arrivals_++] = index;
    if (arrivals_ % batch != 1) return;
    prefetch(std::min(batch, order_.size() - arrivals_),
             [&](std::size_t i) { return order_[arrivals_ + i]; });
  }

  /// `listen(index, node)` will be called for each accumulator that takes the place of another.
  void on_new_accumulator(std::function<void(std::size_t, torch::autograd::Node*)> listen) {
    listen_ = std::move(listen);
  }

  /// Follows what was done to a parameter. Returns whether the reducer can take its gradient.
  bool refresh(std::size_t index) {
    ParameterWatch& parameter = entries_[index].parameter;
    if (parameter.refresh()) listen_(index, parameter.accumulator().get());
    return parameter.fits();
  }

  /// Throws if a parameter has a gradient that the reducer cannot take.
  void require_no_stray_gradient() {
    sweep([&](const Entry& entry, std::size_t index) {
      if (!refresh(index)) entry.parameter.require_no_stray_gradient();
    });
  }

  [[nodiscard]] bool any_trained() const {
    return std::ranges::any_of(
        entries_, [](const Entry& entry) { return entry.parameter.tensor().requires_grad(); });
  }

  [[nodiscard]] bool any_gradient() const {
    return std::ranges::any_of(entries_, [](const Entry& entry) { return shown(entry).defined(); });
  }

  /// The tensor in which the user sees the entry's gradient, if there is one.
  static at::Tensor shown(const Entry& entry) {
    if (entry.dense) return entry.dense->shown();
    return entry.parameter.accumulator() ? entry.parameter.tensor().mutable_grad() : at::Tensor();
  }

  /// Takes every gradient away from the user. The caller makes the reducer drop its own.
  void discard() {
    for_each_dense([](Gradient& gradient) { gradient.discard(); });
    for (const NamedTensor& table : tables_) table.tensor.mutable_grad().reset();
    incomplete_.clear();
  }

  /// Takes the dense gradients away from the user, and returns them by entry. Throws `UsageError`
  /// if the user can still reach one. The caller makes the reducer drop its own.
  std::vector<at::Tensor> take_dense() {
    std::vector<at::Tensor> taken(entries_.size());
    sweep([&](Entry& entry, std::size_t index) {
      const auto& [parameter, dense] = entry;
      at::Tensor gradient = dense ? dense->shown() : at::Tensor();
      if (!gradient.defined()) return;
      dense->discard();
      const bool is_view = dense->memory().is_view(gradient);
      if (is_view) gradient.reset();
      const at::Tensor& only = is_view ? dense->memory().view() : gradient;
      if (only.numel() > 0 && !dense->lent_for_good() &&
          (only.requires_grad() || is_held_elsewhere(only, is_view ? 2 : 1))) {
        parameter.refuse(
            "has a gradient that the loop still holds, or that has a graph, but under "
            "shard_gradients=True only a part of it is valid. Let go of it before backward, or "
            "pass shard_gradients=False.");
      }
      taken[index] = only;
    });
    return taken;
  }

  /// Notes that the gradients hold a part of a pass that threw.
  void mark_incomplete() {
    incomplete_.clear();
    for (const Entry& entry : entries_) {
      const at::Tensor gradient = shown(entry);
      if (gradient.defined()) incomplete_.push_back({&entry, gradient, version_of(gradient)});
    }
  }

  /// Whether the user has left any of those as they were, rather than clearing them.
  [[nodiscard]] bool take_incomplete() {
    return std::ranges::any_of(std::exchange(incomplete_, {}), [](const Incomplete& one) {
      return shown(*one.entry).is_same(one.gradient) && version_of(one.gradient) == one.version;
    });
  }

 private:
  struct Incomplete {
    const Entry* entry;
    at::Tensor gradient;
    std::int64_t version;
  };

  static constexpr std::size_t batch = 16;

  static std::unique_ptr<Gradient> make_gradient(Pass& pass, ParamId id, const at::Tensor& tensor) {
    if (pass.mode == GradientMode::main_grad) return std::make_unique<MainGrad>(pass, id, tensor);
    return std::make_unique<GradAttribute>(pass, id, tensor);
  }

  template <class IndexOf>
  void prefetch(std::size_t count, IndexOf index_of) const {
    for (std::size_t i = 0; i < count; ++i) autograd::prefetch(&entries_[index_of(i)]);
    for (std::size_t i = 0; i < count; ++i) {
      const Gradient* const dense = entries_[index_of(i)].dense.get();
      if (dense != nullptr) autograd::prefetch(dense, sizeof(GradAttribute));
    }
    for (const Level level : {Level::objects, Level::their_parts}) {
      for (std::size_t i = 0; i < count; ++i) {
        const auto& [parameter, dense] = entries_[index_of(i)];
        parameter.prefetch(level);
        if (dense) autograd::prefetch(dense->memory().view(), level);
      }
    }
  }

  std::vector<Entry> entries_;
  std::function<void(std::size_t, torch::autograd::Node*)> listen_;
  std::vector<NamedTensor> tables_;
  std::vector<Parameter> described_;
  std::vector<std::size_t> positions_;
  std::vector<Incomplete> incomplete_;
  std::vector<std::size_t> order_;  ///< Of arrival: this pass's so far, then the last one's.
  std::size_t arrivals_ = 0;
};

}  // namespace gradsync::detail::autograd
