#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/captured_passes.hpp"
#include "gradsync/adapters/torch/detail/forward_broadcast.hpp"
#include "gradsync/adapters/torch/detail/overlap.hpp"
#include "gradsync/adapters/torch/detail/parameter_table.hpp"
#include "gradsync/adapters/torch/detail/replica_check.hpp"
#include "gradsync/adapters/torch/detail/sparse_tables.hpp"
#include "gradsync/adapters/torch/detail/unsynced_gradients.hpp"

namespace gradsync::detail::autograd {

/// Ends the reducer's step after a backward pass, and shows the result: in the gradients, the
/// sparse tables and the module's buffers. Starting and waiting are apart, so that several reducers
/// can all start before any waits, and so that a pass that threw need not wait.
class StepFinisher {
 public:
  /// What is due.
  enum class Stage : std::uint8_t { nothing, finish, abandon, join, wait };

  /// What has a part in a step's record, or in its result.
  struct Parts {
    ModuleState& state;
    ForwardBroadcast& broadcast;
    SparseTables& tables;
    Overlap& overlap;
    CapturedPasses& capture;
    ReplicaCheck& replicas;
    UnsyncedGradients& unsynced;
  };

  StepFinisher(Pass& pass, ParameterTable& table, Parts parts, LoopProgress& progress,
               const Settings& settings)
      : pass_(pass), table_(table), parts_(parts), progress_(progress), settings_(settings) {}

  [[nodiscard]] bool idle() const noexcept { return stage_ == Stage::nothing; }
  [[nodiscard]] bool has_report() const noexcept { return has_report_; }

  void set_weight(double weight) {
    pass_.reducer->set_weight(weight);
    weight_ = weight;
  }

  /// A pass has ended, and its step is to end in this way. A graph that lives may use buffers.
  void schedule(Stage ending, bool graph_lives) noexcept {
    stage_ = ending;
    graph_lives_ = graph_lives;
  }

  /// Launches the rest of a scheduled step.
  void start() {
    if (stage_ == Stage::nothing || stage_ == Stage::wait) return;
    const Stage ending = std::exchange(stage_, Stage::wait);
    ReducerBase& reducer = *pass_.reducer;
    or_fail([&] {
      pass_.access->set_note(note_for(ending));
      if (ending == Stage::join) {
        reducer.start_joined(weight_ > 0 ? Joined::zeros : Joined::excluded, pass_.stream());
      } else if (ending == Stage::abandon) {
        reducer.start_abandon(pass_.stream());
      } else {
        reducer.start_finish(pass_.stream());
      }
    });
  }

  /// Starts a scheduled step if need be, waits for it, and shows its result.
  void complete() {
    if (idle()) return;
    std::exception_ptr verdict;  // of a step that is complete on every rank
    parts_.capture.within([&] {
      start();
      stage_ = Stage::nothing;
      const bool counts = collect_and_agree(verdict);
      const auto& tell = settings_.front_end.after_step;
      if (tell)
        or_fail([&] { tell(counts && pass_.reducer->report().outcome == Outcome::reduced); });
      parts_.capture.end();
    });
    if (verdict) std::rethrow_exception(verdict);
  }

 private:
  /// Waits for the step, and runs the collectives that follow it. Returns its verdict.
  std::exception_ptr collect() {
    std::exception_ptr verdict;
    try {
      pass_.reducer->wait(pass_.stream());
    } catch (const DriftError&) {
      verdict = std::current_exception();
    }
    const StepReport& report = pass_.reducer->report();
    const CombinedNote note = pass_.access->combined_note();
    publish(report, note);
    restore_kept();
    parts_.broadcast.set_due((note.flags & flag::has_default_buffers) != 0);
    if (auto drift = parts_.replicas.judge(note, report)) verdict = std::move(drift);
    return verdict ? verdict : UnsyncedGradients::judge(note, report.step);
  }

  /// Returns whether the step counts.
  bool collect_and_agree(std::exception_ptr& verdict) {
    const auto& agree = settings_.front_end.agree_on_step;
    if (!agree) {
      or_fail([&] { verdict = collect(); });
      return true;
    }
    if (has_dropped_) {
      table_.discard();
      throw UsageError(
          "backward passes ran on several threads at once while a rank was lost, so the later "
          "ones have no step. With min_ranks, run them one after another.");
    }
    std::exception_ptr failure;
    try {
      or_fail([&] {
        verdict = collect();
        pass_.access->channel().drain();
        pass_.access->channel().throw_if_failed();
      });
    } catch (...) {
      failure = std::current_exception();
    }
    or_fail([&] { has_dropped_ = !agree(failure, verdict); });
    if (!has_dropped_) {
      pass_.access->queue_deferred_work();
      return true;
    }
    table_.discard();
    return false;
  }

  AdapterNote note_for(Stage ending) {
    const bool captures = parts_.capture.active();
    const auto& list = settings_.front_end.list_buffers;
    buffers_.clear();
    if (list && ending != Stage::abandon && pass_.reducer->size() > 1) {
      buffers_ = parts_.capture.used() ? list(Listing::after_step_in_graph, false)
                                       : list(Listing::after_step, graph_lives_);
    }
    AdapterNote note{fingerprint_of(buffers_), parts_.overlap.before_finish()};
    if (std::ranges::any_of(buffers_, &NamedTensor::by_default)) {
      note.flags |= flag::has_default_buffers;
    }
    parts_.replicas.write(note, ending == Stage::join, !captures);
    parts_.unsynced.write(note, ending == Stage::finish && weight_ > 0);
    return note;
  }

  void restore_kept() {
    if (!std::exchange(pass_.any_aside, false)) return;
    table_.for_each_dense([](Gradient& gradient) { gradient.memory().restore_kept(); });
  }

  template <class Work>
  void or_fail(Work work) {
    try {
      work();
    } catch (...) {
      stage_ = Stage::nothing;
      parts_.overlap.leave();
      table_.discard();
      // Peers may be in a collective that this rank will now never join.
      const bool goes_on = parts_.capture.active() && pass_.access->was_rejected();
      if (!goes_on) pass_.access->channel().fail(std::current_exception());
      parts_.capture.end();
      throw;
    }
  }

  void publish(const StepReport& report, const CombinedNote& note) {
    std::vector<NamedTensor> buffers = std::exchange(buffers_, {});
    const Channel& channel = pass_.access->channel();
    const bool reduced = report.outcome == Outcome::reduced;
    const double weight = std::exchange(weight_, 1);
    progress_.end_step(reduced);
    has_report_ = true;
    parts_.overlap.after_step(report, note.flags);
    if (settings_.finish_hook) {
      settings_.finish_hook(*pass_.reducer, table_.tables(), weight);
      // What a hook has done to the parameters is part of this step, and may differ by rank.
      for (ParameterTable::Entry& entry : table_.entries()) (void)entry.parameter.was_updated();
    }
    if (report.outcome == Outcome::abandoned) {
      channel.warn(cat("step ", report.step, " was abandoned by ", rank_list(report.abandoned_by),
                       ", so it has no gradients."));
      // A rank that threw has dropped its gradients, and may have new ones by now.
      if (std::ranges::binary_search(report.abandoned_by, channel.rank())) return;
    }
    if (!reduced) return table_.discard();
    table_.for_each_dense([](Gradient& gradient) { gradient.publish(); });
    if (pass_.mode == GradientMode::copy) pass_.reducer->clear(pass_.stream());
    if (!settings_.hook_takes_tables) parts_.tables.reduce(weight, report.step);
    if (channel.size() == 1) return;
    parts_.state.apply_rules(std::move(buffers), report, note.fingerprints_differ);
  }

  Pass& pass_;
  ParameterTable& table_;
  Parts parts_;
  LoopProgress& progress_;
  const Settings& settings_;
  Stage stage_ = Stage::nothing;
  std::vector<NamedTensor> buffers_;  ///< Those that the record has announced.
  bool graph_lives_ = false;
  double weight_ = 1;
  bool has_report_ = false;
  bool has_dropped_ = false;  ///< So another reducer has taken this one's place.
};

}  // namespace gradsync::detail::autograd
