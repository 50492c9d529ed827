#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <thread>

#include "gradsync/detail/reducer/step_state.hpp"

namespace gradsync::detail {

/// Lets threads write gradients without the reducer's lock, and makes other calls wait for them.
class ConcurrentWrites {
 public:
  using Lock = StepState::Lock;

  ConcurrentWrites(StepState& state, const LocalGradients& local, const Channel& channel,
                   Seconds deadline)
      // Bounded, since a deadline of "forever" would overflow the clock.
      : state_(state), local_(local), channel_(channel), limit_(std::min(deadline, Seconds(1e7))) {}

  /// Runs `copy`, which must not throw, with the lock released. `notify` must follow.
  template <class Copy>
  void copy_unlocked(Lock& lock, Copy copy) {
    ++copies_;
    lock.unlock();
    copy();
    lock.lock();
    --copies_;
  }

  /// Like `StepState::enter` for an open step, once no such copy is running.
  Lock enter_after_copies(const char* call) {
    Lock lock = state_.lock();
    while (!await(lock, [&] { return copies_ == 0; })) {
    }  // a copy always ends
    state_.admit(call, Phase::open);  // last, since other calls get in during the wait
    return lock;
  }

  /// Waits while another thread holds a lease on the parameter.
  void await_writer(Lock& lock, ParamId id) {
    const LocalGradients::State& gradient = local_[id];
    if (!gradient.leased()) return;
    if (gradient.writer == std::this_thread::get_id()) {
      state_.misuse(id, "has an open slot. Commit it first.");
    }
    const std::uint64_t step = state_.step();
    const auto step_is_over = [&] {
      return state_.phase() != Phase::open || state_.step() != step;
    };
    const bool in_time = await(lock, [&] {
      return ChannelControl::stops_calls(channel_) || step_is_over() || !gradient.leased();
    });
    ChannelControl::throw_unless_deferred(channel_);
    if (!in_time) {
      state_.misuse(id, "has a slot that another thread has kept open past the deadline.");
    }
    if (step_is_over()) {
      state_.misuse(id, "was waiting for another thread's slot when the step ended.");
    }
  }

  void require_no_open_slot(const char* call) const {
    for (ParamId id = 0; id < local_.size(); ++id) {
      if (local_[id].leased()) state_.misuse(id, "has an open slot. Commit it before ", call, ".");
    }
  }

  /// Call it when a lease or the step has ended.
  void notify() noexcept {
    if (waiters_ > 0) changed_.notify_all();
  }

 private:
  template <class Done>
  bool await(Lock& lock, Done done) {
    ++waiters_;
    const bool in_time = changed_.wait_for(lock, limit_, done);
    --waiters_;
    return in_time;
  }

  StepState& state_;
  const LocalGradients& local_;
  const Channel& channel_;
  Seconds limit_;
  std::condition_variable changed_;
  int copies_ = 0;
  int waiters_ = 0;
};

}  // namespace gradsync::detail
