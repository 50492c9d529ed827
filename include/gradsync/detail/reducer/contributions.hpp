#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "gradsync/detail/reducer/concurrent_writes.hpp"
#include "gradsync/detail/reducer/launcher.hpp"

namespace gradsync::detail {

/// The calls by which gradients enter a reducer: `add`, slots, stable places, and the hints about
/// them. Each checks all that it can before it changes anything.
/// `ReducerBase` has their contracts.
class Contributions {
 public:
  using Lock = StepState::Lock;

  Contributions(StepState& state, ConcurrentWrites& writes, const Model& model, Channel& channel,
                LocalGradients& local, DeferredCopies& deferred, Forecast& forecast,
                Launcher& launcher, Replanner& replanner, const StepPin& pin,
                const Options& options)
      : state_(state),
        writes_(writes),
        model_(model),
        channel_(channel),
        local_(local),
        deferred_(deferred),
        forecast_(forecast),
        launcher_(launcher),
        replanner_(replanner),
        pin_(pin),
        trace_(options.trace.get()),
        automatic_(options.launch == Launch::automatic) {}

  void add(ParamId id, ConstView gradient, Stream stream, Owner owner, Release release) {
    Lock lock = state_.enter(id, "add", Phase::open);
    if (gradient.count != model_.count(id)) {
      state_.misuse(id, "has ", model_.count(id), " elements, but its gradient has ",
                    gradient.count, ".");
    }
    if (const std::string fault = fault_of_values(model_, id, gradient); !fault.empty()) {
      state_.misuse(id, fault);
    }
    if (deferred_.possible()) {
      on_device(channel_, [&] { deferred_.limit_bytes(launcher_.next_bytes()); });
    }
    const Lease lease = begin_write(lock, id, stream);
    Device& device = channel_.device();
    const auto copy = [&] { device.transfer({lease.view, gradient, 1, !lease.overwrite}, stream); };

    if (!deferred_.possible()) {
      // Other threads go on during a long copy. For a short one the lock would cost more.
      gradient.bytes() > 16384 ? writes_.copy_unlocked(lock, copy) : copy();
    } else if (gradient.count > 0) {
      on_device(channel_, [&] {
        if (owner && !lease.late) {
          return deferred_.defer(id, gradient, !lease.overwrite, stream, std::move(owner), release);
        }
        copy();
        if (owner && release == Release::after_run) device.hold({&owner, 1}, stream);
      });
    }
    end_write(lease);
  }

  Lease open_slot(ParamId id, Stream stream) {
    Lock lock = state_.enter(id, "slot", Phase::open);
    Lease lease = begin_write(lock, id, stream);
    lease.memory = local_.memory_of(lease);
    return lease;
  }

  void commit_slot(const Lease& lease, bool committed_before) {
    const Lock lock = state_.enter(lease.id, "commit", Phase::finishing);
    if (committed_before) state_.misuse(lease.id, "has a slot that was committed before.");
    if (!is_current(lease)) {
      state_.misuse(lease.id, "has a slot that was opened in an abandoned step.");
    }
    end_write(lease);
  }

  void drop_slot(const Lease& lease, bool by_exception) noexcept {
    const Lock lock = state_.lock();
    writes_.notify();
    if (ChannelControl::stops_calls(channel_) || !is_current(lease)) return;
    local_.end_write(lease, false);
    if (by_exception && !lease.overwrite) state_.set_spoiled(true);
  }

  View place(ParamId id, Stream stream) {
    Lock lock = state_.enter(id, "place", Phase::open);
    if (model_[id].frozen) {
      state_.misuse(id,
                    "is frozen, so it has no stable place. Unfreeze it and finish a step first.");
    }
    if (!local_[id].stable()) {
      writes_.await_writer(lock, id);
      if (local_[id].launched()) {
        state_.misuse(id, "cannot become a stable place: its bucket has left.");
      }
    }
    if (!local_[id].launched()) local_.order_stream(id, stream, state_.phase() == Phase::idle);
    return local_.make_stable(id, stream);
  }

  void declare_final(ParamId id, Stream stream) {
    const Lock lock = state_.enter(id, "declare_final", Phase::open);
    const LocalGradients::State& gradient = local_[id];
    if (!gradient.stable()) {
      state_.misuse(id, "is not a stable place. Call place first, or use add or slot.");
    }
    if (model_[id].frozen) state_.misuse(id, "is frozen. Unfreeze it and finish a step first.");
    if (gradient.place == LocalGradients::Place::declared_final)
      state_.misuse(id, "was declared final twice.");
    if (gradient.launched()) {
      state_.misuse(id, "was declared final after it was skipped and its bucket left.");
    }
    state_.open();
    local_.declare_final(id, stream);
    count_arrival(id, false);
  }

  void expect(ParamId id, std::uint32_t arrivals) {
    const Lock lock = state_.enter(id, "a hint", Phase::open);
    forecast_.hint(id, arrivals);
    if (state_.phase() == Phase::open) launch_if_automatic();
  }

  void set_frozen(ParamId id, bool frozen) {
    const Lock lock = state_.enter(id, "set_frozen", Phase::open);
    replanner_.want_frozen(id, frozen);
  }

  bool launched(ParamId id) {
    const Lock lock = state_.enter(id, "launched", Phase::finishing);
    return state_.phase() == Phase::finishing || local_[id].launched();
  }

 private:
  Lease begin_write(Lock& lock, ParamId id, Stream stream) {
    writes_.await_writer(lock, id);
    if (pin_.active() && local_[id].launched()) {
      state_.misuse(
          id, "got a gradient after its bucket left. A captured step must repeat the one before.");
    }
    local_.reserve(id, stream);
    state_.open();
    Lease lease = local_.begin_write(id, stream);
    lease.step = state_.step();
    return lease;
  }

  [[nodiscard]] bool is_current(const Lease& lease) const noexcept {
    return state_.phase() == Phase::open && lease.step == state_.step();
  }

  void end_write(const Lease& lease) {
    local_.end_write(lease, true);
    if (lease.late && model_[lease.id].frozen) replanner_.want_frozen(lease.id, false);
    writes_.notify();
    count_arrival(lease.id, lease.late);
  }

  void count_arrival(ParamId id, bool late) {
    if (trace_ != nullptr) {
      trace_->span(model_[id].name, channel_.rank(), state_.step(), Trace::now(),
                   Trace::Track::arrivals);
    }
    if (launcher_.accumulating()) return;
    forecast_.arrive(id, late);
    launch_if_automatic();
  }

  void launch_if_automatic() {
    if (automatic_) on_device(channel_, [&] { launcher_.launch_ready(); });
  }

  StepState& state_;
  ConcurrentWrites& writes_;
  const Model& model_;
  Channel& channel_;
  LocalGradients& local_;
  DeferredCopies& deferred_;
  Forecast& forecast_;
  Launcher& launcher_;
  Replanner& replanner_;
  const StepPin& pin_;
  Trace* trace_;
  bool automatic_;
};

}  // namespace gradsync::detail
