#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "gradsync/adapters/torch/backward.hpp"

namespace gradsync::detail::autograd {

/// A `shared_ptr` or an `intrusive_ptr`, depending on PyTorch's version.
using NodePointer = decltype(torch::autograd::get_current_node());

/// The node that accumulates a parameter's gradient. It lasts while it is held, so the hooks of a
/// frozen parameter are in place if that is unfrozen later.
inline NodePointer accumulator_of(const at::Tensor& parameter) {
  const bool trained = parameter.requires_grad();
  parameter.set_requires_grad(true);
  NodePointer node = torch::autograd::impl::grad_accumulator(parameter);
  parameter.set_requires_grad(trained);
  return node;
}

/// Whether the current pass runs only a part of its graph, as `autograd.grad` does.
inline bool pass_is_partial() {
  const auto* const filter = torch::autograd::get_current_graph_task_exec_info();
  return filter != nullptr && !filter->empty();
}

/// Whether the current pass does not filter this node out.
inline bool will_run(const NodePointer& node) {
  if (!pass_is_partial()) return true;
  const auto& filter = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = filter.find(node.get());
  return found != filter.end() && found->second.needed_;
}

/// What autograd tells a reducer. The calls come with `mutex_` held, inside a pass.
class Listener : public Participant {
 protected:
  /// If no hook of the user's is waiting to see the gradient, it may take it and return true.
  virtual bool before_accumulation(std::size_t index, const at::Tensor& incoming,
                                   bool unwatched) = 0;
  virtual void after_accumulation(std::size_t index, const at::Tensor& incoming) = 0;
  /// Whether a pass that reaches the module's output is one that should have reached a parameter.
  [[nodiscard]] virtual bool trains() const = 0;

  static bool has_listener(torch::autograd::Node& node) {
    return std::ranges::any_of(node.post_hooks(), [](const auto& hook) {
      const auto* const ours = dynamic_cast<const After*>(hook.get());
      return ours != nullptr && !ours->listener.expired();
    });
  }

  /// Hooks are never taken off, since autograd may be running them. They fall silent with us.
  void listen_to_accumulator(torch::autograd::Node& node, std::size_t index) {
    auto after = std::make_unique<After>(self(), index);
    node.add_pre_hook(std::make_unique<Before>(self(), index, node, after.get()));
    node.add_post_hook(std::move(after));
  }

  /// Makes a pass through `output` count, even if it reaches no parameter or throws before it does.
  void listen_to_output(const at::Tensor& output) {
    if (!output.grad_fn()) return;
    auto& hooks = output.grad_fn()->tensor_pre_hooks();  // the first that run
    hooks.insert(hooks.begin(), std::make_unique<AtOutput>(self()));
  }

 private:
  using List = torch::autograd::variable_list;
  using Weak = std::weak_ptr<Listener>;

  Weak self() { return std::static_pointer_cast<Listener>(shared_from_this()); }

  template <class Call>
  static void tell(const Weak& weak, Call call) {
    const std::shared_ptr<Listener> listener = weak.lock();
    if (!listener) return;
    try {
      const std::scoped_lock lock(listener->mutex_);
      call(*listener);
    } catch (const Error&) {
      listener->rethrow();
    }
  }

  struct After final : torch::autograd::FunctionPostHook {
    After(Weak to, std::size_t number) : listener(std::move(to)), index(number) {}
    List operator()(const List& outputs, const List& inputs) override {
      tell(listener, [&](Listener& to) {
        if (to.in_pass()) to.after_accumulation(index, inputs.front());
      });
      return outputs;
    }
    Weak listener;
    std::size_t index;
  };

  struct Before final : torch::autograd::FunctionPreHook {
    Before(Weak to, std::size_t number, torch::autograd::Node& owner, const After* partner)
        : listener(std::move(to)), index(number), node(owner), after(partner) {}
    List operator()(const List& grads) override {
      bool taken = false;
      tell(listener, [&](Listener& to) {
        // The user's hooks must have run before a gradient can leave, whenever they were added.
        auto& hooks = node.post_hooks();
        if (hooks.back().get() != after) {
          std::ranges::stable_partition(hooks,
                                        [&](const auto& hook) { return hook.get() != after; });
        }
        to.enlist();
        const bool unwatched =
            hooks.size() == 1 && node.pre_hooks().size() == 1 && !node.tensor_post_acc_grad_hooks();
        taken = to.before_accumulation(index, grads.front(), unwatched);
      });
      return taken ? List(1) : grads;
    }
    Weak listener;
    std::size_t index;
    torch::autograd::Node& node;
    const torch::autograd::FunctionPostHook* after;
  };

  struct AtOutput final : torch::autograd::FunctionPreHook {
    explicit AtOutput(Weak to) : listener(std::move(to)) {}
    List operator()(const List& grads) override {
      if (pass_is_partial()) return grads;
      tell(listener, [](Listener& to) {
        if (to.trains()) to.enlist();
      });
      return grads;
    }
    Weak listener;
  };
};

}  // namespace gradsync::detail::autograd
