#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/backward.hpp"
#include "gradsync/adapters/torch/detail/live_forwards.hpp"
#include "gradsync/adapters/torch/detail/sync_choice.hpp"
#include "gradsync/core/errors.hpp"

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
inline bool will_run(torch::autograd::Node* node) {
  if (!pass_is_partial()) return true;
  const auto& filter = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = filter.find(node);
  return found != filter.end() && found->second.needed_;
}

/// Whether the node is in the current pass's graph, and will run. It cannot see into a nested pass.
inline bool will_reach(torch::autograd::Node* node) {
  const auto* graph = torch::autograd::get_current_graph_task_nodes_in_graph();
  return graph != nullptr && graph->contains(node) && will_run(node);
}

/// The hooks by which autograd tells a reducer of each accumulation and of its outputs. The calls
/// come with `mutex_` held, inside a pass.
class Listener : public Participant {
 public:
  /// Begins the pass of each listener whose output or parameters it is going to reach. If it throws
  /// on its way there, all must abandon their steps, or they would fall behind one another. And all
  /// ranks must count its collectives from the same one on.
  static void tell_those_ahead() {
    const auto& graph = *torch::autograd::get_current_graph_task_nodes_in_graph();
    thread_local int searched_task = -1;
    const int task = torch::autograd::get_current_graph_task_id();
    if (std::exchange(searched_task, task) == task) return;
    std::vector<Weak> ahead;
    {
      const std::scoped_lock lock(waiting().mutex);
      for (const auto& [hook, output] : waiting().outputs) {
        if (!pass_is_partial() && graph.contains(output)) ahead.push_back(hook->listener);
      }
      std::erase_if(waiting().accumulators,
                    [](const auto& entry) { return entry.first.expired(); });
      for (const auto& [listener, nodes] : waiting().accumulators) {
        if (std::ranges::any_of(nodes, will_reach)) ahead.push_back(listener);
      }
    }
    for (const Weak& weak : ahead) tell_of_output(weak);
  }

  /// Of the listeners on a parameter only one may be on. The others ignore new passes.
  void set_listening(bool on) noexcept { listening_ = on; }

 protected:
  /// `hooked` says that the user has hooks there. If not, it may take the gradient and return true.
  virtual bool before_accumulation(std::size_t index, const at::Tensor& incoming, bool hooked) = 0;
  virtual void after_accumulation(std::size_t index, const at::Tensor& incoming) = 0;
  /// Whether a pass that reaches the module's output is one that should have reached a parameter.
  [[nodiscard]] virtual bool trains() const = 0;
  /// The pass has reached an output of `forward`, for the first time.
  virtual void reach(const ForwardPass& forward) = 0;
  /// An accumulation has thrown on another thread.
  virtual void drop_accumulation(std::size_t index) = 0;

  [[nodiscard]] bool listening() const noexcept { return listening_; }
  /// Whether a thread is between `before_accumulation` and `after_accumulation`.
  [[nodiscard]] bool accumulating() const noexcept { return !accumulations_.empty(); }
  void forget_accumulations() noexcept { accumulations_.clear(); }

  static bool has_listener(torch::autograd::Node& node) {
    return std::ranges::any_of(node.post_hooks(), [](const auto& hook) {
      const auto* const ours = dynamic_cast<const After*>(hook.get());
      const auto listener = ours != nullptr ? ours->listener.lock() : nullptr;
      return listener && listener->listening_;
    });
  }

  /// Once the listener is gone its hooks do nothing. They stay until the next listener comes, since
  /// autograd may be running them. `nodes` has each parameter's accumulator, or null.
  void listen_to_accumulators(std::vector<torch::autograd::Node*> nodes) {
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      if (nodes[index] != nullptr) add_hooks(index, *nodes[index]);
    }
    const std::scoped_lock lock(waiting().mutex);
    std::erase_if(waiting().accumulators, [](const auto& entry) { return entry.first.expired(); });
    waiting().accumulators.emplace_back(self(), std::move(nodes));
  }

  /// `node` has taken the place of the parameter's accumulator.
  void listen_to_accumulator(std::size_t index, torch::autograd::Node* node) {
    add_hooks(index, *node);
    const std::scoped_lock lock(waiting().mutex);
    for (auto& [listener, nodes] : waiting().accumulators) {
      if (is_self(listener)) nodes[index] = node;
    }
  }

  /// Makes a pass through `output` count, even if it reaches no parameter or throws before it does.
  void listen_to_output(const at::Tensor& output, const std::shared_ptr<ForwardPass>& forward) {
    if (!output.grad_fn()) return;
    auto& hooks = output.grad_fn()->tensor_pre_hooks();  // the first that run
    hooks.insert(hooks.begin(), std::make_unique<AtOutput>(self(), *output.grad_fn(), forward));
  }

  /// Which of our outputs the running pass has in its graph.
  [[nodiscard]] Outputs outputs_in_pass() {
    const auto& graph = *torch::autograd::get_current_graph_task_nodes_in_graph();
    Outputs found = Outputs::none;
    const auto count = [&](const AtOutput& hook) {
      if (!is_self(hook.listener)) return;
      const bool others =
          found == Outputs::others || hook.forward->reduces || hook.forward->reached;
      found = others ? Outputs::others : Outputs::accumulating;
    };
    {
      const std::scoped_lock lock(waiting().mutex);
      for (const auto& [hook, output] : waiting().outputs) {
        if (graph.contains(output)) count(*hook);
      }
    }
    if (found != Outputs::none) return found;
    for (torch::autograd::Node* node : graph) {  // a second pass through them, or none
      for (const auto& hook : node->tensor_pre_hooks()) {
        if (const auto* const ours = dynamic_cast<const AtOutput*>(hook.get())) count(*ours);
      }
    }
    return found;
  }

 private:
  using List = torch::autograd::variable_list;
  using Weak = std::weak_ptr<Listener>;

  Weak self() { return std::static_pointer_cast<Listener>(shared_from_this()); }

  bool is_self(const Weak& weak) {
    const auto me = weak_from_this();
    return !weak.owner_before(me) && !me.owner_before(weak);
  }

  struct AtOutput;

  struct Accumulation {
    std::size_t index;
    std::thread::id thread;
    int task;
  };

  void add_hooks(std::size_t index, torch::autograd::Node& node) {
    if (!in_backward()) {
      std::erase_if(node.pre_hooks(), [](const auto& hook) { return is_dead<Before>(*hook); });
      std::erase_if(node.post_hooks(), [](const auto& hook) { return is_dead<After>(*hook); });
    }
    auto after = std::make_unique<After>(self(), index);
    node.add_pre_hook(std::make_unique<Before>(self(), index, node, after.get()));
    node.add_post_hook(std::move(after));
  }

  template <class Ours, class Hook>
  static bool is_dead(const Hook& hook) {
    const auto* const ours = dynamic_cast<const Ours*>(&hook);
    return ours != nullptr && ours->listener.expired();
  }

  /// Concurrent passes take turns at a parameter. Returns false while another thread has it.
  bool try_begin_accumulation(std::size_t index) {
    const std::thread::id thread = std::this_thread::get_id();
    const auto other = std::ranges::find_if(accumulations_, [&](const Accumulation& one) {
      return one.index == index && one.thread != thread;
    });
    if (other != accumulations_.end()) {
      if (is_running(other->task)) return false;
      accumulations_.erase(other);
      drop_accumulation(index);
    }
    accumulations_.push_back({index, thread, torch::autograd::get_current_graph_task_id()});
    return true;
  }

  /// Returns whether this thread had begun one.
  bool end_accumulation(std::size_t index) {
    const int task = torch::autograd::get_current_graph_task_id();
    return std::erase_if(accumulations_, [&](const Accumulation& one) {
             return one.index == index && one.task == task;
           }) > 0;
  }

  /// Each listener's accumulators, and the outputs that no pass has reached yet, by their hooks.
  struct Waiting {
    std::mutex mutex;
    std::vector<std::pair<Weak, std::vector<torch::autograd::Node*>>> accumulators;
    std::unordered_map<const AtOutput*, torch::autograd::Node*> outputs;
  };

  static Waiting& waiting() {
    static auto* const one = new Waiting();  // graphs may outlive static objects
    return *one;
  }

  /// Returns whether that began the listener's pass.
  template <class Call>
  static bool tell(const Weak& weak, Call call) {
    const std::shared_ptr<Listener> listener = weak.lock();
    if (!listener) return false;
    try {
      const std::scoped_lock lock(listener->mutex_);
      const bool was_in_pass = listener->in_pass();
      call(*listener);
      return !was_in_pass && listener->in_pass();
    } catch (const Error&) {
      listener->rethrow();
    }
    return false;
  }

  [[nodiscard]] bool hears() const noexcept { return listening_ || in_pass(); }

  static bool tell_of_output(const Weak& weak) {
    return tell(weak, [](Listener& to) {
      if (to.hears() && to.trains()) (void)to.enlist();
    });
  }

  struct PreHook : torch::autograd::FunctionPreHook {
    explicit PreHook(Weak to) : listener(std::move(to)) {}
    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*arguments*/) const override {
      try {
        throw UsageError(
            "Compiled autograd is not compatible with gradsync. Compile only the module.");
      } catch (const Error&) {
        if (const auto alive = listener.lock()) alive->rethrow();
        throw;
      }
    }
    Weak listener;
  };

  struct After final : torch::autograd::FunctionPostHook {
    After(Weak to, std::size_t number) : listener(std::move(to)), index(number) {}
    List operator()(const List& outputs, const List& inputs) override {
      tell(listener, [&](Listener& to) {
        if (to.end_accumulation(index) && to.in_pass())
          to.after_accumulation(index, inputs.front());
      });
      return outputs;
    }
    Weak listener;
    std::size_t index;
  };

  struct Before final : PreHook {
    Before(Weak to, std::size_t number, torch::autograd::Node& owner, const After* partner)
        : PreHook(std::move(to)), index(number), node(owner), after(partner) {}
    List operator()(const List& grads) override {
      bool taken = false;
      for (bool busy = true; busy;) {
        busy = false;
        const bool began = tell(listener, [&](Listener& to) {
          if (!to.hears()) return;
          taken = !to.enlist();  // the pass has been abandoned, and must leave no gradient
          busy = !taken && !to.try_begin_accumulation(index);
          if (!taken && !busy) taken = to.before_accumulation(index, grads.front(), order_hooks());
        });
        if (began) tell_those_ahead();
        // The other thread needs the lock to finish.
        if (busy) std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
      return taken ? List(1) : grads;
    }

    /// The user's hooks must have run before a gradient can leave, whenever they were added.
    /// Returns whether there are any.
    [[nodiscard]] bool order_hooks() const {
      auto& hooks = node.post_hooks();
      if (hooks.back().get() != after) {
        std::ranges::stable_partition(hooks, [&](const auto& hook) { return hook.get() != after; });
      }
      return hooks.size() > 1 || node.pre_hooks().size() > 1 || node.tensor_post_acc_grad_hooks();
    }

    std::size_t index;
    torch::autograd::Node& node;
    const torch::autograd::FunctionPostHook* after;
  };

  struct AtOutput final : PreHook {
    AtOutput(Weak to, torch::autograd::Node& owner, std::shared_ptr<ForwardPass> from)
        : PreHook(std::move(to)), forward(std::move(from)) {
      const std::scoped_lock lock(waiting().mutex);
      waiting().outputs.try_emplace(this, &owner);
    }
    AtOutput(const AtOutput&) = delete;
    AtOutput& operator=(const AtOutput&) = delete;
    ~AtOutput() override { stop_waiting(); }

    List operator()(const List& grads) override {
      if (pass_is_partial()) return grads;
      const bool began = tell_of_output(listener);
      stop_waiting();  // or each loss that the user keeps would be looked at in every pass
      if (!forward->reached.exchange(true))
        tell(listener, [&](Listener& to) { to.reach(*forward); });
      if (began) tell_those_ahead();
      return grads;
    }

    void stop_waiting() const {
      const std::scoped_lock lock(waiting().mutex);
      waiting().outputs.erase(this);
    }

    std::shared_ptr<ForwardPass> forward;
  };

  std::vector<Accumulation> accumulations_;
  std::atomic<bool> listening_ = true;
};

}  // namespace gradsync::detail::autograd
