#pragma once

// Python runs signal handlers on its main thread, whenever that runs Python code. A handler that
// saves and exits must not run in the middle of a reduction, so these keep it waiting until after.

#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <csignal>
#include <optional>
#include <utility>

#include "gradsync/core/watch.hpp"

namespace gradsync::python {

/// The handlers that Python knows. These calls need the GIL, and run no Python code.
class Handlers {
 public:
  /// Call it once, as the module is imported.
  static void load() {
    const py::module_ signals = py::module_::import("_signal");
    const py::object main = py::module_::import("threading").attr("main_thread")();
    get_ = py::object(signals.attr("getsignal")).release();
    default_ = py::object(signals.attr("default_int_handler")).release();
    main_thread_ = main.attr("ident").cast<unsigned long>();
  }

  static bool on_main_thread() noexcept { return PyThread_get_thread_ident() == main_thread_; }
  /// Only the thread that forked is left in the child.
  static void after_fork() noexcept { main_thread_ = PyThread_get_thread_ident(); }

  static bool ctrl_c_raises() { return get_(SIGINT).is(default_); }

  /// Whether the user has set any. That of a `DataLoader` for its workers' deaths does not count.
  static bool any() {
    for (int number = 1; number < 32; ++number) {
      const py::object handler = get_(number);
      if (number != SIGCHLD && PyCallable_Check(handler.ptr()) != 0 && !handler.is(default_)) {
        return true;
      }
    }
    return false;
  }

 private:
  static inline py::handle get_;
  static inline py::handle default_;
  static inline std::atomic<unsigned long> main_thread_ = 0;
};

/// On the main thread: whether Ctrl-C should end a wait now, without running other handlers. If the
/// user handles it, the wait gets some time to end by itself first. It needs the GIL.
inline bool ctrl_c_is_due() {
  static std::optional<detail::Clock::time_point> pending_since;
  if (PyOS_InterruptOccurred() == 0) {
    pending_since.reset();
    return false;
  }
  PyErr_SetInterrupt();  // the call above has taken it
  const auto now = detail::Clock::now();
  if (!pending_since) pending_since = now;
  if (!Handlers::ctrl_c_raises() && now - *pending_since < Seconds(10)) return false;
  pending_since.reset();
  return true;
}

/// Sees Ctrl-C from a thread that is not the main one, where Python runs no signal handlers. With
/// CUDA, backward ends on such a thread while the main one waits for it.
class InterruptSpy {
 public:
  /// Whether Ctrl-C has come since the last call, if that was a moment ago.
  static bool poll() {
    thread_local detail::Clock::time_point polled;
    thread_local unsigned known = 0;
    const auto now = detail::Clock::now();
    const bool same_wait = now - std::exchange(polled, now) < Seconds(0.5);
    struct sigaction current{};
    (void)sigaction(SIGINT, nullptr, &current);
    const bool plain_handler = (current.sa_flags & SA_SIGINFO) == 0 &&
                               current.sa_handler != SIG_DFL && current.sa_handler != SIG_IGN;
    if (plain_handler && current.sa_handler != &on_signal) {
      previous_ = std::exchange(current.sa_handler, &on_signal);
      (void)sigaction(SIGINT, &current, nullptr);
    }
    const unsigned count = count_;
    return std::exchange(known, count) != count && same_wait;
  }

 private:
  static void on_signal(int number) {
    ++count_;
    previous_.load()(number);
  }

  static inline std::atomic<unsigned> count_ = 0;
  static inline std::atomic<void (*)(int)> previous_ = nullptr;
};

}  // namespace gradsync::python
