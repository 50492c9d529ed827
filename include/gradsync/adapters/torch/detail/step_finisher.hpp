#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/captured_passes.hpp"
#include "gradsync/adapters/torch/detail/overlap.hpp"
#include "gradsync/adapters/torch/detail/parameter_table.hpp"
#include "gradsync/adapters/torch/detail/sparse_tables.hpp"
#include "gradsync/adapters/torch/detail/training_loop.hpp"

namespace gradsync::detail::autograd {

/// Ends the reducer's step after a backward pass, and shows the result: in the gradients, the
/// sparse tables and the module's buffers. Starting and waiting are apart, so that several reducers
/// can all start before any waits, and so that a pass that threw need not wait.
class StepFinisher {
 public:
  /// What is due.
  enum class Stage : std::uint8_t { nothing, finish, abandon, join, wait };

  StepFinisher(Pass& pass, ParameterTable& table, ModuleState& state, SparseTables& tables,
               Overlap& overlap, CapturedPasses& capture, LoopProgress& progress,
               const Settings& settings)
      : pass_(pass),
        table_(table),
        state_(state),
        tables_(tables),
        overlap_(overlap),
        capture_(capture),
        progress_(progress),
        settings_(settings) {}

  [[nodiscard]] bool idle() const noexcept { return stage_ == Stage::nothing; }
  [[nodiscard]] bool has_report() const noexcept { return has_report_; }

  void set_weight(double weight) {
    pass_.reducer->set_weight(weight);
    weight_ = weight;
  }

  /// A pass has ended, and its step is to end in this way.
  void schedule(Stage ending) noexcept { stage_ = ending; }

  /// Launches the rest of a scheduled step.
  void start() {
    if (stage_ == Stage::nothing || stage_ == Stage::wait) return;
    const Stage ending = std::exchange(stage_, Stage::wait);
    ReducerBase& reducer = *pass_.reducer;
    or_fail([&] {
      const bool lists =
          settings_.front_end.list_buffers && ending != Stage::abandon && reducer.size() > 1;
      const std::uint64_t buffers = lists ? state_.announce(settings_.front_end.list_buffers()) : 0;
      pass_.access->set_note({buffers, overlap_.before_finish()});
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
    std::exception_ptr drift;
    capture_.within([&] {
      start();
      stage_ = Stage::nothing;
      or_fail([&] {
        try {
          pass_.reducer->wait(pass_.stream());
        } catch (const DriftError&) {  // the step itself is complete, on every rank
          drift = std::current_exception();
        }
        const StepReport& report = pass_.reducer->report();
        publish(report);
        if (const auto& tell = settings_.front_end.after_step) tell(report.outcome == Outcome::reduced);
      });
      capture_.end();
    });
    if (drift) std::rethrow_exception(drift);
  }

 private:
  template <class Work>
  void or_fail(Work work) {
    try {
      work();
    } catch (...) {
      stage_ = Stage::nothing;
      overlap_.leave();
      table_.discard();
      // Peers may be in a collective that this rank will now never join.
      const bool goes_on = capture_.active() && pass_.access->was_rejected();
      if (!goes_on) pass_.access->channel().fail(std::current_exception());
      capture_.end();
      throw;
    }
  }

  void publish(const StepReport& report) {
    const Channel& channel = pass_.access->channel();
    const bool reduced = report.outcome == Outcome::reduced;
    const double weight = std::exchange(weight_, 1);
    progress_.end_step(reduced);
    has_report_ = true;
    const CombinedNote note = pass_.access->combined_note();
    overlap_.after_step(report, note.flags);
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
    if (!settings_.hook_takes_tables) tables_.reduce(weight, report.step);
    if (channel.size() == 1) return;
    std::vector<NamedTensor> buffers;
    if (settings_.front_end.end_step) {
      const bool is_root = channel.rank() == first_rank_with_data(report, channel.size());
      buffers = settings_.front_end.end_step(is_root, capture_.used());
    }
    state_.apply_rules(buffers, report, note.fingerprints_differ);
  }

  Pass& pass_;
  ParameterTable& table_;
  ModuleState& state_;
  SparseTables& tables_;
  Overlap& overlap_;
  CapturedPasses& capture_;
  LoopProgress& progress_;
  const Settings& settings_;
  Stage stage_ = Stage::nothing;
  double weight_ = 1;
  bool has_report_ = false;
};

}  // namespace gradsync::detail::autograd
