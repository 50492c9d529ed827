#pragma once

// Shows each bucket's reduction in PyTorch's profiler. That records only the thread that started
// it and those that PyTorch hands its state to, so the communication thread borrows that state.

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "gradsync/precision/any.hpp"

namespace gradsync::detail::autograd {

/// The profiler of the thread that begins a step, if it has one. It changes only between steps.
class StepProfiler {
 public:
  void begin_step() {
    end_step();
    if (!at::hasCallbacks()) return;
    state_ = State{at::get_record_function_tls_(), c10::ThreadLocalDebugInfo::current(),
                   std::this_thread::get_id()};
  }

  void end_step() noexcept { state_.reset(); }

  /// Runs `work` on any thread, in a range that is named after the exchange.
  template <class Work>
  void record(const Exchange& exchange, Work work) const {
    if (!state_) return work();
    if (state_->thread == std::this_thread::get_id()) return in_range(exchange, work);
    const c10::DebugInfoGuard profiler(state_->profiler);
    const auto restore = c10::make_scope_exit(
        [own = at::get_record_function_tls_()] { at::set_record_function_tls_(own); });
    at::set_record_function_tls_(state_->callbacks);
    in_range(exchange, work);
  }

 private:
  struct State {
    at::RecordFunctionTLS callbacks;
    std::shared_ptr<c10::ThreadLocalDebugInfo> profiler;
    std::thread::id thread;
  };

  template <class Work>
  static void in_range(const Exchange& exchange, Work work) {
    at::RecordFunction range(at::RecordScope::USER_SCOPE);
    if (range.isActive()) {
      range.before(cat("gradsync::reduce ", exchange.is_repair() ? "late parts of " : "", "bucket ",
                       exchange.index()));
    }
    work();
  }

  std::optional<State> state_;
};

/// Another wire, with a range around each exchange.
struct ProfiledWire {
  wire::Any inner;
  std::shared_ptr<const StepProfiler> profiler;

  [[nodiscard]] WireTraits traits() const { return inner.traits(); }
  [[nodiscard]] std::size_t scratch_bytes(const BucketShape& shape) const {
    return inner.scratch_bytes(shape);
  }
  void reduce(Exchange& exchange) {
    profiler->record(exchange, [&] { inner.reduce(exchange); });
  }
  void accept(Device& device, Stream stream, Gate gate) { inner.accept(device, stream, gate); }
  [[nodiscard]] std::string settings() const { return inner.settings(); }
  [[nodiscard]] StateShape state_shape(const Parameter& parameter) const {
    return inner.state_shape(parameter);
  }
  void init_state(const Parameter& parameter, View state) const {
    inner.init_state(parameter, state);
  }
};

static_assert(Wire<ProfiledWire>);

}  // namespace gradsync::detail::autograd
