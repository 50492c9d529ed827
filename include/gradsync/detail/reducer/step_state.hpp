#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <thread>

#include "gradsync/detail/reducer/reducer_core.hpp"

namespace gradsync::detail {

/// How a call waits for other threads that are writing gradients without the lock.
class WriterWaits : public BetweenSteps {
 protected:
  using BetweenSteps::BetweenSteps;

  /// Other calls get in while it waits for other threads' copies, so it checks afterwards.
  Lock enter_after_copies(const char* call) {
    Lock lock(mutex_);
    while (!await(lock, [&] { return copying_ == 0; })) {
    }  // a copy always ends
    admit(call, Phase::open);
    return lock;
  }

  /// Waits while another thread writes to the parameter.
  void await_writer(Lock& lock, ParamId id) {
    const Intake::Cell& cell = parts_.intake[id];
    if (!cell.writing) return;
    if (cell.writer == std::this_thread::get_id()) misuse(id, "has an open slot. Commit it first.");
    const std::uint64_t step = parts_.declared.step;
    const auto step_is_over = [&] { return phase_ != Phase::open || parts_.declared.step != step; };
    const bool in_time =
        await(lock, [&] { return parts_.channel.failed() || step_is_over() || !cell.writing; });
    parts_.channel.throw_if_failed();
    if (!in_time) {
      misuse(id, "has a slot that another thread has kept open past the deadline.");
    }
    if (step_is_over()) misuse(id, "was waiting for another thread's slot when the step ended.");
  }

  void wake_writers() noexcept {
    if (waiters_ > 0) written_.notify_all();
  }

  int copying_ = 0;  ///< Hand-overs that are being copied without the lock.

 private:
  template <class Done>
  bool await(Lock& lock, Done done) {
    ++waiters_;
    // Bounded, since a deadline of "forever" would overflow the clock.
    const bool in_time =
        written_.wait_for(lock, std::min(parts_.options.wait.deadline, Seconds(1e7)), done);
    --waiters_;
    return in_time;
  }

  std::condition_variable written_;
  int waiters_ = 0;
};

}  // namespace gradsync::detail
