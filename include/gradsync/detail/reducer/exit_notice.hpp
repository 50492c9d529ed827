#pragma once

#include <chrono>
#include <exception>
#include <thread>

#include "gradsync/channel.hpp"

namespace gradsync::detail {

/// Tells the peers when a reducer is destroyed in mid-step or by an exception, so that they do not
/// wait for the deadline.
class ExitNotice {
 public:
  /// Call it when every rank throws the same error, and could go on afterwards.
  void note_shared_error() noexcept { shared_error_at_ = Clock::now(); }

  /// What to tell the peers of a reducer that is being destroyed. Null if it ends normally.
  [[nodiscard]] const char* reason(bool in_step) const noexcept {
    if (unwinding()) return "an exception destroyed its reducer";
    return in_step ? "its reducer was destroyed in mid-step" : nullptr;
  }

  void send(Channel& channel, const char* reason) const noexcept {
    // The peers may still be leaving the collective that led to a shared error. They should get
    // that error and not this notice, which only those that catch it need.
    if (unwinding())
      std::this_thread::sleep_until(shared_error_at_ + std::chrono::milliseconds(200));
    channel.leave(reason);
  }

 private:
  [[nodiscard]] bool unwinding() const noexcept { return std::uncaught_exceptions() > exceptions_; }

  int exceptions_ = std::uncaught_exceptions();
  Clock::time_point shared_error_at_{};
};

}  // namespace gradsync::detail
