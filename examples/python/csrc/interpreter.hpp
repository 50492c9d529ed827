#pragma once

// Calls between threads that do not hold the GIL and Python, and the errors that cross with them.
// No lock of gradsync's is ever taken with the GIL held, so the GIL may be taken under any of them.

#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <csignal>
#include <exception>
#include <memory>
#include <utility>

#include "gradsync/core/watch.hpp"

namespace gradsync::python {

/// A Python object that any thread may copy or drop.
using Shared = std::shared_ptr<py::object>;

inline Shared share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* last) {
            if (Py_IsInitialized() == 0) return;
            const py::gil_scoped_acquire gil;
            delete last;
          }};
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

/// One reducer's way to and from Python.
class Interpreter {
 public:
  /// Runs `work` with the GIL. A Python exception is kept for `raise`, and travels as a C++ one,
  /// which a failed reducer can throw again and tell its peers of.
  template <class Work>
  auto call(Work work) {
    const py::gil_scoped_acquire gil;
    try {
      return work();
    } catch (py::error_already_set& error) {
      if (error.trace()) (void)PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
      if (!pending_) pending_ = share(error.value());
      throw AbortedError(py::repr(error.value()).cast<std::string>());
    }
  }

  bool interrupted() {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) {
      pending_ = share(py::error_already_set().value());
      give_up();
    } else if (py::module_::import("gradsync.torch._process")
                   .attr("misses_ctrl_c")()
                   .cast<bool>()) {
      // The main thread raises `KeyboardInterrupt` by itself once it runs again.
      if (InterruptSpy::poll()) give_up();
    }
    return gave_up();
  }

  /// Tells Python code that is waiting on the communication thread to stop.
  void give_up() noexcept { gave_up_ = true; }
  [[nodiscard]] bool gave_up() const noexcept { return gave_up_; }

  /// Throws the exception in flight as a Python exception.
  [[noreturn]] void raise() {
    const py::gil_scoped_acquire gil;
    py::object exception;
    try {
      throw;
    } catch (const Error& error) {
      const Shared pending = std::exchange(pending_, {});
      exception = pending ? *pending : translated(error);
    }
    PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
    throw py::error_already_set();
  }

  /// Runs `work` without the GIL, which the caller holds.
  template <class Work>
  auto released(Work work) {
    try {
      const py::gil_scoped_release release;
      return work();
    } catch (const Error&) {
      raise();
    }
  }

 private:
  template <class Type>
  static bool is(const Error& error) {
    return dynamic_cast<const Type*>(&error) != nullptr;
  }

  static const char* class_of(const Error& error) {
    if (is<UsageError>(error)) return "UsageError";
    if (is<MismatchError>(error)) return "MismatchError";
    if (is<ResourceError>(error)) return "ResourceError";
    if (is<TimeoutError>(error)) return "DeadlineError";
    if (is<PeerError>(error)) return "PeerError";
    if (is<BackendError>(error)) return "BackendError";
    return is<AbortedError>(error) ? "AbortedError" : "Error";
  }

  static py::object translated(const Error& error) {
    // A peer's reason may have been cut in the middle of a character.
    const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    return py::module_::import("gradsync.errors")
        .attr(class_of(error))(message, error.step(), error.ranks(), error.parameters());
  }

  std::atomic<bool> gave_up_ = false;
  Shared pending_;  ///< Guarded by the GIL.
};

}  // namespace gradsync::python
