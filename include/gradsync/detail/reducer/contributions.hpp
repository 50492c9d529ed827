#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/reducer/step_state.hpp"
#include "gradsync/detail/plan/gradient_check.hpp"

namespace gradsync::detail {

/// The calls that make up a step. Each checks all that it can before it changes anything.
/// `ReducerBase` has their contracts.
class Step : public WriterWaits {
 public:
  Step(std::vector<Parameter> parameters, Options options, Policies policies)
      : WriterWaits(std::move(parameters), std::move(options), std::move(policies)) {}

  void add(ParamId id, ConstView gradient, Stream stream, Owner owner,
           Release release = Release::after_run) {
    Lock lock = enter(id, "add", Phase::open);
    if (const std::string fault = fault_of_gradient(parts_.model, id, gradient); !fault.empty()) {
      misuse(id, fault);
    }
    limit_deferred_bytes();
    const Lease lease = begin_write(lock, id, stream);
    HandOvers& hand_overs = parts_.intake.hand_overs();
    const Transfer copy{lease.view, gradient, 1, !lease.overwrite};
    Device& device = parts_.channel.device();

    if (!hand_overs.possible()) {
      // Other threads go on during a long copy. For a short one the lock would cost more.
      const bool unlocked = gradient.bytes() > 16384;
      if (unlocked) {
        ++copying_;
        lock.unlock();
      }
      device.transfer(copy, stream);
      if (unlocked) {
        lock.lock();
        --copying_;
      }
    } else if (gradient.count > 0) {
      on_device([&] {
        if (owner && !lease.late) {
          hand_overs.defer(id, gradient, copy.add, stream, std::move(owner), release);
          return;
        }
        device.transfer(copy, stream);
        if (owner && release == Release::after_run) device.hold({&owner, 1}, stream);
      });
    }
    arrive(lease);
  }

  Lease lease(ParamId id, Stream stream) {
    Lock lock = enter(id, "slot", Phase::open);
    Lease lease = begin_write(lock, id, stream);
    lease.memory = parts_.intake.memory_of(lease);
    return lease;
  }

  void commit(const Lease& lease, bool again) {
    const Lock lock = enter(lease.id, "commit", Phase::finishing);
    if (again) misuse(lease.id, "has a slot that was committed before.");
    if (!is_current(lease)) misuse(lease.id, "has a slot that was opened in an abandoned step.");
    arrive(lease);
  }

  void drop(const Lease& lease, bool unwinding) noexcept {
    const Lock lock(mutex_);
    wake_writers();
    if (parts_.channel.failed() || !is_current(lease)) return;
    parts_.intake.end_write(lease, false);
    spoiled_ = spoiled_ || (unwinding && !lease.overwrite);
  }

  View place(ParamId id, Stream stream) {
    Lock lock = enter(id, "place", Phase::open);
    if (parts_.model[id].frozen) {
      misuse(id, "is frozen, so it has no stable place. Unfreeze it and finish a step first.");
    }
    if (!parts_.intake[id].stable) {
      await_writer(lock, id);
      if (parts_.intake[id].closed)
        misuse(id, "cannot become a stable place: its bucket has left.");
      order_after_earlier_work(id, stream);
      parts_.intake.make_stable(id, stream);
    } else if (!parts_.intake[id].closed) {
      order_after_earlier_work(id, stream);
    }
    return parts_.schedule.gradients().view(id);
  }

  void declare_final(ParamId id, Stream stream) {
    const Lock lock = enter(id, "declare_final", Phase::open);
    Intake::Cell& cell = parts_.intake[id];
    if (!cell.stable) misuse(id, "is not a stable place. Call place first, or use add or slot.");
    if (parts_.model[id].frozen) misuse(id, "is frozen. Unfreeze it and finish a step first.");
    if (cell.final) misuse(id, "was declared final twice.");
    if (cell.closed) misuse(id, "was declared final after it was skipped and its bucket left.");
    open_step();
    parts_.intake.touch(id, stream);
    cell.final = cell.filled = true;
    count_arrival(id, false);
  }

  void expect(ParamId id, std::uint32_t arrivals) {
    const Lock lock = enter(id, "a hint", Phase::open);
    parts_.forecast.hint(id, arrivals);
    if (phase_ == Phase::open) launch_if_automatic();
  }

  void set_accumulating(bool on) {
    const Lock lock = enter("set_accumulating", Phase::open);
    accumulating_ = on;
  }

  void launch(std::size_t buckets) {
    const Lock lock = enter_after_copies("launch");
    launcher_.for_each_waiting(buckets, [&](ParamId id) {
      const Intake::Cell& cell = parts_.intake[id];
      if (cell.closed) return;
      if (cell.writing) misuse(id, "has an open slot. Commit it before its bucket is launched.");
      if (cell.stable && !launcher_.ready(id)) {
        misuse(id, "is a stable place. Declare it final or skip it before its bucket is launched.");
      }
    });
    open_step();
    on_device([&] { launcher_.launch_below(buckets); });
  }

  void launch_ready() {
    const Lock lock = enter("launch_ready", Phase::open);
    if (phase_ == Phase::open && !accumulating_) on_device([&] { launcher_.launch_ready(); });
  }

  // For an adapter that orders the buckets against other collectives, one bucket at a time

  std::optional<std::size_t> next_bucket(bool only_if_ready) {
    const Lock lock = enter("launch", Phase::open);
    if (!only_if_ready) return launcher_.next();
    const bool ready = phase_ == Phase::open && launcher_.next() && launcher_.next_is_ready();
    return ready ? launcher_.next() : std::nullopt;
  }

  /// Launches it come what may, since the peers do. If one of its parameters has an open slot, the
  /// step ends as abandoned, and that parameter is returned.
  std::optional<ParamId> launch_next(bool overlapped) {
    const Lock lock = enter_after_copies("launch");
    std::optional<ParamId> open;
    launcher_.for_each_waiting(*launcher_.next() + 1, [&](ParamId id) {
      if (parts_.intake[id].writing && !parts_.intake[id].closed) open = id;
    });
    open_step();
    spoiled_ = spoiled_ || open;
    on_device([&] { launcher_.launch_next(overlapped); });
    return open;
  }

  void await_launched() { launcher_.await_launched(); }

  bool launched(ParamId id) {
    const Lock lock = enter(id, "launched", Phase::finishing);
    return phase_ == Phase::finishing || parts_.intake[id].closed;
  }

  void set_weight(double weight) {
    const Lock lock = enter_before_launch("set_weight");
    if (!(weight >= 0 && weight <= 1e300)) {
      throw UsageError(cat("a weight must be finite and not negative, and ", weight, " is not."));
    }
    if (parts_.options.reduction != Reduction::weighted_mean && weight != 0 && weight != 1) {
      throw UsageError(
          cat("a weight of ", weight, " needs Reduction::weighted_mean in the options."));
    }
    parts_.declared.weight = weight;
  }

  void set_loss_scale(double scale) {
    const Lock lock = enter_before_launch("set_loss_scale");
    if (!(scale > 0) || !is_finite(scale)) {
      throw UsageError(cat("a loss scale must be finite and positive, and ", scale, " is not."));
    }
    if (phase_ == Phase::open) require_can_carry(scale);
    parts_.declared.loss_scale = scale;
  }

  void set_tag(std::uint64_t tag) {
    const Lock lock = enter("set_tag", Phase::open);
    parts_.declared.tag = tag;
  }

  void set_frozen(ParamId id, bool frozen) {
    const Lock lock = enter(id, "set_frozen", Phase::open);
    parts_.intake[id].wants_frozen = frozen;
  }

  void clear(Stream stream, bool zero_places) {
    const Lock lock = enter_after_copies("clear");
    require_no_launch("clear");
    require_no_open_slot("clear");
    if (phase_ == Phase::idle) parts_.intake.streams().move_home(stream);
    for (ParamId id = 0; phase_ == Phase::open && id < parts_.model.size(); ++id) {
      parts_.intake.touch(id, stream);
    }
    parts_.intake.clear(0, parts_.model.size(), stream, zero_places);
    has_result_ = spoiled_ = false;
  }

  void clear(ParamId id, Stream stream) {
    Lock lock = enter(id, "clear", Phase::open);
    await_writer(lock, id);
    if (parts_.intake[id].closed && !parts_.model[id].frozen) {
      misuse(id, "cannot be cleared: its bucket has left.");
    }
    order_after_earlier_work(id, stream);
    parts_.intake.clear(id, id + 1, stream, true);
    has_result_ = false;
  }

  void start_finish(Stream stream, Ending ending) {
    const Lock lock = enter_after_copies(ending == Ending::abandon ? "abandon" : "finish");
    if (spoiled_) ending = Ending::abandon;
    if (ending != Ending::abandon) require_no_open_slot("finish");
    open_step(ending != Ending::abandon);

    Declaration& declared = parts_.declared;
    declared.finish_began = Clock::now();
    declared.ending = ending;
    if (ending == Ending::joined) declared.out_of_data = true;  // nothing has been launched
    // Whatever a failed backward has left need not be sent.
    if (ending == Ending::abandon && !launcher_.any_launched()) declared.weight = 0;
    phase_ = Phase::finishing;
    wake_writers();
    on_device([&] {
      parts_.intake.streams().use(stream);
      launcher_.finish();
    });
  }

  void start_joined(Joined as, Stream stream) {
    clear(stream, true);
    set_weight(as == Joined::zeros ? 1 : 0);
    start_finish(stream, Ending::joined);
  }

  const StepReport& wait(Stream stream) {
    Lock lock = enter("wait", Phase::finishing);
    if (phase_ != Phase::finishing)
      throw UsageError("wait was called with no start_finish before it.");
    lock.unlock();
    const std::exception_ptr verdict = launcher_.await();
    lock.lock();

    Declaration& declared = parts_.declared;
    parts_.report.exposed = Clock::now() - declared.finish_began;
    std::swap(last_report_, parts_.report);
    if (Trace* trace = parts_.options.trace.get()) {
      trace->span("finish", parts_.channel.rank(), declared.step, declared.finish_began);
    }
    declared = {.step = declared.step + 1, .loss_scale = declared.loss_scale};
    phase_ = Phase::idle;
    accumulating_ = spoiled_ = false;
    has_result_ = true;
    peers_throw_too_ = verdict != nullptr;
    on_device([&] { parts_.intake.streams().move_home(stream); });
    if (verdict) std::rethrow_exception(verdict);

    const std::uint64_t every = parts_.options.check_replicas_every;
    // A rank that has joined need not keep up with the others' parameters.
    if (every > 0 && declared.step % every == 0 && last_report_.joined.empty() && !parts_.pinned) {
      compare_replicas(stream);
    }
    return last_report_;
  }

 private:
  // An uncleared gradient stays in place and is reduced again. That is right for a mean, since all
  // ranks hold the same one, and for nothing else.
  void require_can_carry(double loss_scale) const {
    if (parts_.intake.carried() == 0) return;
    const char* obstacle = nullptr;
    if (parts_.options.reduction == Reduction::sum) obstacle = "a sum";
    if (parts_.model.sharded()) obstacle = "sharding";
    if (loss_scale != 1) obstacle = "a loss scale";
    if (obstacle == nullptr) return;
    ParamId id = 0;
    while (!parts_.intake[id].carried) ++id;
    misuse(id, "still has the last step's gradient, which cannot carry over with ", obstacle,
           ". Call clear first",
           parts_.intake[id].stable ? ", or assume_cleared if you zeroed it yourself." : ".");
  }

  /// Flushes the deferred copies above 64 MiB, or above the size of the bucket that is filling, so
  /// that their sources can be freed. It costs a second pass, for the scale.
  void limit_deferred_bytes() {
    HandOvers& hand_overs = parts_.intake.hand_overs();
    if (hand_overs.bytes() <= (std::size_t{64} << 20U)) return;
    if (const auto filling = launcher_.next()) {
      const BucketShape& shape = parts_.schedule[*filling].shape;
      if (hand_overs.bytes() < shape.count * size_of(shape.dtype)) return;
    }
    on_device([&] { hand_overs.flush(); });
  }

  void require_no_open_slot(const char* call) const {
    for (ParamId id = 0; id < parts_.model.size(); ++id) {
      if (parts_.intake[id].writing) misuse(id, "has an open slot. Commit it before ", call, ".");
    }
  }

  void require_no_launch(const char* call) const {
    if (!launcher_.any_launched()) return;
    throw UsageError(cat("step ", parts_.declared.step, ": ", call,
                         " must come before the step's first launch. Call it before backward."),
                     {parts_.declared.step});
  }

  Lock enter_before_launch(const char* call) {
    Lock lock = enter(call, Phase::open);
    require_no_launch(call);
    return lock;
  }

  void open_step(bool checked = true) {
    if (phase_ != Phase::idle) return;
    if (checked) require_can_carry(parts_.declared.loss_scale);
    parts_.channel.check();
    parts_.report.buckets.assign(parts_.schedule.plan().size(), {});
    phase_ = Phase::open;
  }

  Lease begin_write(Lock& lock, ParamId id, Stream stream) {
    await_writer(lock, id);
    if (parts_.pinned && parts_.intake[id].closed) {
      misuse(id,
             "got a gradient after its bucket left. A captured step must repeat the one before.");
    }
    parts_.intake.reserve(id, stream);
    open_step();
    Lease lease = parts_.intake.begin_write(id, stream);
    lease.step = parts_.declared.step;
    return lease;
  }

  [[nodiscard]] bool is_current(const Lease& lease) const noexcept {
    return phase_ == Phase::open && lease.step == parts_.declared.step;
  }

  void arrive(const Lease& lease) {
    parts_.intake.end_write(lease, true);
    if (lease.late && parts_.model[lease.id].frozen) parts_.intake[lease.id].wants_frozen = false;
    wake_writers();
    count_arrival(lease.id, lease.late);
  }

  void count_arrival(ParamId id, bool late) {
    if (Trace* trace = parts_.options.trace.get()) {
      trace->span(parts_.model[id].name, parts_.channel.rank(), parts_.declared.step, Trace::now(),
                  Trace::Track::arrivals);
    }
    if (accumulating_) return;
    parts_.forecast.arrive(id, late);
    launch_if_automatic();
  }

  void launch_if_automatic() {
    if (parts_.options.launch == Launch::automatic && !accumulating_) {
      on_device([&] { launcher_.launch_ready(); });
    }
  }

  void order_after_earlier_work(ParamId id, Stream stream) {
    if (phase_ == Phase::idle) {
      parts_.intake.streams().move_home(stream);
    } else {
      parts_.intake.touch(id, stream);
    }
  }

  /// Runs work that cannot be undone if the device fails in the middle of it.
  template <class Work>
  void on_device(Work work) {
    try {
      work();
    } catch (...) {
      if (parts_.model.memory() != Memory::host) parts_.channel.fail(std::current_exception());
      throw;
    }
  }

  bool accumulating_ = false;
  bool spoiled_ = false;  ///< An exception may have left half a contribution in a gradient.
};

}  // namespace gradsync::detail
