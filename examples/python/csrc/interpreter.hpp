#pragma once

// Calls between threads that do not hold the GIL and Python, and the errors that cross with them.
// No lock of gradsync's is ever taken with the GIL held, so the GIL may be taken under any of them.

#include <ATen/ThreadLocalState.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <exception>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/core/watch.hpp"
#include "gradsync/detail/util/text.hpp"
#include "signals.hpp"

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

/// Another reference to an object that Python holds, whatever holder PyTorch has given its class.
template <class T>
c10::intrusive_ptr<T> retained(const py::object& object) {
  return c10::intrusive_ptr<T>::unsafe_reclaim_from_nonowning(object.cast<T*>());
}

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

  /// Like `call`, for the middle of a step. Where a signal handler of the user's could run in it,
  /// it runs on another thread, which has the caller's modes and stream.
  template <class Work>
  auto call_in_step(Work work) {
    if (!Handlers::on_main_thread() || !call(&Handlers::any)) return call(work);
    const at::ThreadLocalState modes;
    const auto stream = device_.is_cpu()
                            ? std::optional<c10::Stream>()
                            : c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
    return std::async(std::launch::async,
                      [&] {
                        const at::ThreadLocalStateGuard with_modes(modes);
                        const c10::OptionalStreamGuard on_stream(stream);
                        return call(work);
                      })
        .get();
  }

  /// `while_waiting` runs now and then in a long wait. `global_ranks` are by the reducer's own.
  void set_up(at::Device device, Shared while_waiting, std::vector<int> global_ranks) {
    device_ = device;
    while_waiting_ = std::move(while_waiting);
    global_ranks_ = std::move(global_ranks);
  }

  bool interrupted() {
    {
      const py::gil_scoped_acquire gil;
      if (!Handlers::on_main_thread()) {
        // The main thread raises `KeyboardInterrupt` by itself once it runs again.
        if (Handlers::ctrl_c_raises() && InterruptSpy::poll()) give_up();
      } else if (ctrl_c_is_due() && PyErr_CheckSignals() != 0) {
        pending_ = share(py::error_already_set().value());
        give_up();
      }
    }
    if (!gave_up() && while_waiting_) call_in_step([&] { (*while_waiting_)(); });
    return gave_up();
  }

  /// Tells Python code that is waiting on the communication thread to stop.
  void give_up() noexcept { gave_up_ = true; }
  [[nodiscard]] bool gave_up() const noexcept { return gave_up_; }

  /// Whether Python has raised, or has been interrupted.
  [[nodiscard]] bool has_exception() const {
    const py::gil_scoped_acquire gil;
    return gave_up_ || pending_ != nullptr;
  }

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
    if (is<DriftError>(error)) return "DriftError";
    if (is<MismatchError>(error)) return "MismatchError";
    if (is<ResourceError>(error)) return "ResourceError";
    if (is<TimeoutError>(error)) return "DeadlineError";
    if (is<PeerError>(error)) return "PeerError";
    if (is<BackendError>(error)) return "BackendError";
    if (is<JoinError>(error)) return "JoinError";
    if (is<MembershipError>(error)) return "MembershipError";
    return is<AbortedError>(error) ? "AbortedError" : "Error";
  }

  /// For an error that names ranks of a group that are not the job's numbers.
  [[nodiscard]] std::string in_global_ranks(const Error& error) const {
    std::vector<int> global;
    for (const int rank : error.ranks()) {
      const auto index = static_cast<std::size_t>(rank);
      global.push_back(index < global_ranks_.size() ? global_ranks_[index] : rank);
    }
    if (global == error.ranks()) return {};
    return detail::cat(" These numbers are the process group's: its ",
                       detail::rank_list(error.ranks()), global.size() == 1 ? " is" : " are",
                       " global ", detail::rank_list(global), ".");
  }

  [[nodiscard]] py::object translated(const Error& error) const {
    // A peer's reason may have been cut in the middle of a character.
    const py::object message =
        py::bytes(error.what() + in_global_ranks(error)).attr("decode")("utf-8", "replace");
    return py::module_::import("gradsync.errors")
        .attr(class_of(error))(message, error.step(), error.ranks(), error.parameters());
  }

  at::Device device_ = at::kCPU;
  Shared while_waiting_;
  std::vector<int> global_ranks_;
  std::atomic<bool> gave_up_ = false;
  Shared pending_;  ///< Guarded by the GIL.
};

}  // namespace gradsync::python
