#pragma once

// Finds the end of the outermost backward pass, whether it returns or throws.

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace gradsync::detail::autograd {

inline bool in_backward() { return torch::autograd::get_current_graph_task_id() >= 0; }

/// The graph task that this thread is running. PyTorch gives out only one of its members.
inline torch::autograd::GraphTask& current_graph_task() {
  using torch::autograd::GraphTask;
  const auto* const member = torch::autograd::get_current_graph_task_exec_info();
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Winvalid-offsetof"
  const char* const task = reinterpret_cast<const char*>(member) - offsetof(GraphTask, exec_info_);
#pragma GCC diagnostic pop
  return *reinterpret_cast<GraphTask*>(const_cast<char*>(task));
}

/// Something that backward passes work on. Passes that are nested in each other count as one.
class Participant : public std::enable_shared_from_this<Participant> {
 public:
  Participant() = default;
  Participant(const Participant&) = delete;
  Participant& operator=(const Participant&) = delete;
  virtual ~Participant() = default;

  /// Throws the exception in flight, in the form in which it should leave `backward`.
  [[noreturn]] virtual void rethrow() const { throw; }

 protected:
  /// Takes part in the pass that this thread is running, unless that has thrown on another thread.
  /// The caller holds `mutex_`.
  [[nodiscard]] bool enlist();

  /// The first pass has begun. `mutex_` is held, here and in the next three.
  virtual void begin_pass() = 0;
  /// Another thread has begun a pass of its own while ours is open.
  virtual void begin_concurrent_pass() = 0;
  /// The last pass has ended. Each participant is told before any is asked to complete.
  virtual void end_pass(bool threw) = 0;
  /// After a pass that threw there is no caller to wait for, or to throw to. `alone` says that the
  /// pass had no other participant.
  virtual void complete_pass(bool threw, bool alone) = 0;

  [[nodiscard]] std::uint64_t serial() const noexcept { return serial_; }
  [[nodiscard]] bool in_pass() const noexcept { return open_; }

  /// Whether this graph task is one of ours, and has not thrown.
  [[nodiscard]] bool is_running(int task) const {
    const auto found = std::ranges::find(tasks_, task, &Running::id);
    return found != tasks_.end() && !found->failed();
  }

  /// Outside backward: ends a pass that has thrown, if its task has not told us yet or never will.
  void end_orphaned_pass() {
    if (open_ && !in_backward()) forget_failed_tasks();
  }

  /// Recursive, because a hook may call back into its reducer.
  mutable std::recursive_mutex mutex_;

 private:
  friend class Task;

  struct Running {
    int id = 0;
    bool outermost = false;
    c10::intrusive_ptr<c10::ivalue::Future> result;

    [[nodiscard]] bool failed() const { return result->hasError(); }
  };

  void forget_failed_tasks() {
    threw_ |= std::erase_if(tasks_, [](const Running& task) { return task.failed(); }) > 0;
    if (tasks_.empty()) close(true);
  }

  void close(bool threw) {
    open_ = false;
    end_pass(std::exchange(threw_, false) || threw);
  }

  static std::uint64_t next_serial() noexcept {
    static std::atomic<std::uint64_t> count = 0;
    return count++;
  }

  /// Construction is collective, so this order is the same on every rank.
  std::uint64_t serial_ = next_serial();
  std::uint64_t passes_ = 0;
  std::vector<Running> tasks_;
  bool open_ = false;
  bool threw_ = false;
};

/// The participants of one autograd graph task. The task's final callback owns it, so if that never
/// runs, the destructor learns that the pass threw. A GPU's thread may destroy it only after
/// `backward` has returned, so an outermost task also watches its result.
class Task {
 public:
  explicit Task(int id) : id_(id) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  ~Task() {
    {
      const std::scoped_lock lock(registry().mutex);
      registry().tasks.erase(id_);
    }
    try {
      // An inner task dies as its `backward` call returns, inside the outer task.
      const bool nested = torch::autograd::get_current_node() && in_backward();
      if (nested) adopt(members_);
      if (!returned_) leave(/*threw=*/true, /*nested=*/false);
    } catch (...) {
      // A reducer that has failed throws the same error from its next call.
    }
  }

  static void join(const Participant::Running& running, Participant& participant) {
    std::unique_lock lock(registry().mutex);
    std::weak_ptr<Task>& known = registry().tasks[running.id];
    std::shared_ptr<Task> task = known.lock();
    const bool is_new = !task;
    if (is_new) known = task = std::make_shared<Task>(running.id);
    task->members_.push_back({participant.weak_from_this(), participant.passes_});
    lock.unlock();
    if (!is_new) return;
    torch::autograd::Engine::get_default_engine().queue_callback([task] { task->returned(); });
    if (!running.outermost) return;
    running.result->addCallback(
        [weak = std::weak_ptr(task)](c10::ivalue::Future& result) {
          // In backward, this is the call above, on a task that has just failed elsewhere.
          if (!result.hasError() || in_backward()) return;
          if (const auto failed = weak.lock()) failed->leave(/*threw=*/true, /*nested=*/false);
        },
        /*uses_future=*/false);
  }

 private:
  struct Member {
    std::weak_ptr<Participant> participant;
    std::uint64_t pass = 0;
  };

  struct Registry {
    std::mutex mutex;
    std::unordered_map<int, std::weak_ptr<Task>> tasks;
  };

  /// Runs in the outer task. With several devices, another thread may destroy the inner one.
  struct HandOver final : torch::autograd::FunctionPostHook {
    torch::autograd::variable_list operator()(
        const torch::autograd::variable_list& outputs,
        const torch::autograd::variable_list& /*inputs*/) override {
      adopt(std::exchange(members, {}));
      return outputs;
    }
    std::vector<Member> members;
  };

  static Registry& registry() {
    static auto* const one = new Registry();  // autograd's threads may outlive static objects
    return *one;
  }

  static void adopt(const std::vector<Member>& members) {
    for (const Member& member : members) {
      const auto participant = member.participant.lock();
      if (!participant) continue;
      const std::scoped_lock lock(participant->mutex_);
      if (participant->open_ && participant->passes_ == member.pass) (void)participant->enlist();
    }
  }

  /// The inner pass may run in one of the node's hooks, so a list that has any must not grow. The
  /// destructor stands in for the hook then.
  void hand_over_to(torch::autograd::Node& outer) const {
    auto& hooks = outer.post_hooks();
    if (hooks.empty()) hooks.push_back(std::make_unique<HandOver>());
    if (auto* const ours = dynamic_cast<HandOver*>(hooks.front().get())) {
      ours->members.insert(ours->members.end(), members_.begin(), members_.end());
    }
  }

  void returned() {
    returned_ = true;
    const auto outer = torch::autograd::get_current_node();
    if (outer) hand_over_to(*outer);
    leave(/*threw=*/false, /*nested=*/static_cast<bool>(outer));
  }

  void leave(bool threw, bool nested) {
    std::vector<std::shared_ptr<Participant>> all;
    {
      const std::scoped_lock lock(registry().mutex);  // other threads may still be joining
      for (const Member& member : members_) {
        if (auto participant = member.participant.lock()) all.push_back(std::move(participant));
      }
    }
    // Ranks reach their reducers in any order, but must wait for them in one.
    std::ranges::sort(all, {}, [](const auto& participant) { return participant->serial_; });

    std::exception_ptr error;
    std::shared_ptr<Participant> failed;
    const auto attempt = [&](const std::shared_ptr<Participant>& participant, auto call) {
      try {
        const std::scoped_lock lock(participant->mutex_);
        call();
      } catch (...) {
        if (error) return;
        error = std::current_exception();
        failed = participant;
      }
    };
    // Each with whether its pass counts as one that threw, as it does if `close` throws.
    std::vector<std::pair<std::shared_ptr<Participant>, bool>> ended;
    for (const auto& participant : all) {
      attempt(participant, [&] {
        const auto is_this = [&](const Participant::Running& task) { return task.id == id_; };
        if (std::erase_if(participant->tasks_, is_this) == 0) return;
        participant->threw_ |= threw;
        if (nested || !participant->tasks_.empty()) return;
        ended.emplace_back(participant, true);
        participant->close(false);
        ended.back().second = threw;
      });
    }
    for (const auto& one : ended) {
      attempt(one.first, [&] { one.first->complete_pass(one.second, ended.size() == 1); });
    }
    if (!error || threw) return;
    try {
      std::rethrow_exception(error);
    } catch (...) {
      failed->rethrow();
    }
  }

  int id_;
  std::vector<Member> members_;
  bool returned_ = false;
};

inline bool Participant::enlist() {
  const int id = torch::autograd::get_current_graph_task_id();
  if (std::ranges::find(tasks_, id, &Running::id) != tasks_.end()) return true;
  const torch::autograd::GraphTask& task = current_graph_task();
  if (task.has_error_) return false;
  const auto ended = [](const Running& other) { return other.outermost && other.failed(); };
  if (std::ranges::any_of(tasks_, ended)) forget_failed_tasks();
  if (!open_) {
    begin_pass();
    open_ = true;
    ++passes_;
  } else if (task.reentrant_depth_ == 0 && std::ranges::any_of(tasks_, &Running::outermost)) {
    begin_concurrent_pass();
  }
  Task::join(tasks_.emplace_back(Running{id, task.reentrant_depth_ == 0, task.future_result_}),
             *this);
  return true;
}

}  // namespace gradsync::detail::autograd
