#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <utility>

#include "gradsync/adapters/torch/detail/backward_pass.hpp"
#include "gradsync/adapters/torch/detail/step_finisher.hpp"

namespace gradsync::detail::autograd {

/// Decides what each backward pass is, and begins and ends it. The caller holds the reducer's lock.
///
/// Passes that overlap in time share one step, but each that asked for a step gets one in the end,
/// so that the number of steps does not depend on timing.
class PassControl {
 public:
  using Stage = StepFinisher::Stage;

  PassControl(Pass& pass, ParameterTable& table, BackwardPass& backward, StepFinisher& finisher,
              StepFinisher::Parts parts, const LoopProgress& progress, const Settings& settings)
      : pass_(pass),
        table_(table),
        backward_(backward),
        finisher_(finisher),
        parts_(parts),
        progress_(progress),
        settings_(settings) {}

  // Any thread may call these four, without the lock.
  [[nodiscard]] bool reducing() const noexcept { return reducing_; }
  void set_reducing(bool on) noexcept { reducing_ = on; }
  [[nodiscard]] SyncChoice& choice() noexcept { return choice_; }
  [[nodiscard]] LiveForwards& forwards() noexcept { return forwards_; }

  void broadcast_buffers(ForwardBroadcast::From from, bool graph_lives) {
    if (parts_.broadcast.state() != ForwardBroadcast::State::due) return;
    parts_.broadcast.run(parts_.capture.is_wanted() ? From::capture : from,
                         graph_lives && !parts_.capture.used(), progress_.steps());
  }

  /// An outermost pass has reached the reducer, and has these `outputs` of it in its graph.
  void begin_pass(Outputs outputs) {
    finisher_.complete();
    steps_owed_ = 0;
    begin(choose(outputs), true);
  }

  /// `mid_accumulation` says that some thread is adding to a gradient.
  void begin_concurrent_pass(Outputs outputs, bool mid_accumulation) {
    if (choose(outputs) == PassKind::step) add_step(mid_accumulation);
  }

  /// A nested pass has reached the output of a forward that ran in backward, outside `no_sync`.
  void require_step(bool mid_accumulation) {
    if (!pass_.reduces && steps_owed_ == 0) add_step(mid_accumulation);
  }

  void end_pass(bool threw) {
    if (!pass_.reduces) {
      end_local_pass(threw);
      if (steps_owed_ == 0) return;
      --steps_owed_;
      begin(PassKind::step, false);
    }
    const std::exception_ptr error = end_backward(threw);
    const bool dropped = threw || backward_.incomplete() || error;
    if (dropped) table_.discard();
    finisher_.schedule(dropped ? Stage::abandon : Stage::finish, graph_is_kept_ || forwards_.any());
    // A GPU's communicators need one order on all ranks, including those that call `take_part`.
    const bool takes_turns = settings_.shares_its_channel || is_gpu(pass_.device);
    if (!takes_turns) finisher_.start();
    if (error) std::rethrow_exception(error);
  }

  /// After every reducer in the pass has ended it. If this one is `alone`, there was no other.
  void complete_pass(bool threw, bool alone) {
    // A GPU's step goes on only while its caller waits, and later calls may come in any order.
    // And a reducer that may be replaced must be so before the next pass begins.
    const bool waits = !threw || steps_owed_ > 0 || settings_.shares_its_channel ||
                       settings_.front_end.agree_on_step || parts_.capture.active() ||
                       (is_gpu(pass_.device) && !alone);
    waits ? finisher_.complete() : finisher_.start();
    for (int owed = std::exchange(steps_owed_, 0); owed > 0; --owed) {
      begin(PassKind::step, false);
      end_pass(threw);
      finisher_.complete();
    }
  }

  /// A whole step, in which what the gradients hold is this rank's part.
  void step_without_pass(Stage ending, Joined as) {
    if (parts_.capture.is_wanted()) {
      throw UsageError("a step with no backward pass cannot be captured.");
    }
    graph_is_kept_ = false;
    if (ending == Stage::join) {
      broadcast_buffers(From::joined_step, true);
      backward_.begin_joined();
      finisher_.set_weight(as == Joined::zeros ? 1 : 0);
      finisher_.schedule(ending, false);
    } else {
      (void)choice_.take(true, Outputs::none);
      begin(PassKind::step, false);
      end_pass(ending == Stage::abandon);
    }
    finisher_.complete();
  }

 private:
  using From = ForwardBroadcast::From;

  PassKind choose(Outputs outputs) {
    // Without outputs nobody can tell what other graphs there are.
    graph_is_kept_ = outputs == Outputs::none || current_graph_task().keep_graph_;
    const auto& is_local = settings_.front_end.is_local_pass;
    const bool had_forward = choice_.had_forward();
    if (outputs == Outputs::none && (reducing_ || had_forward) && is_local &&
        is_local(had_forward)) {
      return reducing_ ? PassKind::local : PassKind::accumulating;
    }
    return choice_.take(reducing_, outputs) ? PassKind::step : PassKind::accumulating;
  }

  void begin(PassKind kind, bool runs_backward) {
    CapturedPasses& capture = parts_.capture;
    const bool reduces = kind == PassKind::step;
    if (reduces && settings_.front_end.begin_step) settings_.front_end.begin_step();
    if (reduces) broadcast_buffers(From::step, true);
    if (capture.is_wanted()) {
      if (settings_.front_end.agree_on_step) {
        throw UsageError("with min_ranks the host ends each step, so no pass can be captured.");
      }
      if (reduces) parts_.tables.refuse_capture();
      capture.begin(reduces, parts_.state.memory());
    }
    try {
      backward_.begin(kind, runs_backward);
      if (capture.active()) return;
      if (reduces) parts_.replicas.begin_step();
      if (kind == PassKind::accumulating) parts_.replicas.begin_accumulating_pass();
    } catch (...) {
      capture.end();
      throw;
    }
  }

  void add_step(bool mid_accumulation) {
    if (pass_.reduces || mid_accumulation) {
      ++steps_owed_;
    } else {
      end_local_pass(false);
      begin(PassKind::step, true);
    }
  }

  std::exception_ptr end_backward(bool threw) {
    try {
      parts_.capture.within([&] { backward_.end(threw); });
    } catch (...) {
      return std::current_exception();
    }
    return nullptr;
  }

  /// Of a pass that is no step.
  void end_local_pass(bool threw) {
    const std::exception_ptr error = end_backward(threw);
    if (threw || backward_.incomplete() || error) table_.mark_incomplete();
    if (backward_.kind() == PassKind::local) parts_.unsynced.after_local_pass();
    parts_.capture.within([&] { parts_.capture.end(); });
    if (settings_.front_end.after_local_pass) settings_.front_end.after_local_pass();
    if (error) std::rethrow_exception(error);
  }

  Pass& pass_;
  ParameterTable& table_;
  BackwardPass& backward_;
  StepFinisher& finisher_;
  StepFinisher::Parts parts_;
  const LoopProgress& progress_;
  const Settings& settings_;
  SyncChoice choice_;
  LiveForwards forwards_;
  std::atomic<bool> reducing_ = true;
  bool graph_is_kept_ = false;  ///< The last pass may be followed by another through its graph.
  int steps_owed_ = 0;
};

}  // namespace gradsync::detail::autograd
