#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "gradsync/adapters/torch/detail/hooks.hpp"
#include "gradsync/adapters/torch/detail/overlap.hpp"
#include "gradsync/adapters/torch/detail/parameter_table.hpp"
#include "gradsync/adapters/torch/detail/replica_check.hpp"

namespace gradsync::detail::autograd {

/// Takes one backward pass's gradients to the reducer: it brings `.grad` and the reducer into step
/// before the pass, passes each accumulation on, and collects what is left at the end.
class BackwardPass {
 public:
  BackwardPass(Pass& pass, ParameterTable& table, Overlap& overlap, LoopProgress& progress,
               const ReplicaCheck& replicas, const Settings& settings)
      : pass_(pass),
        table_(table),
        overlap_(overlap),
        progress_(progress),
        replicas_(replicas),
        settings_(settings) {}

  /// With `runs_backward` false, the gradients as they stand are this rank's part of a step.
  void begin(PassKind kind, bool runs_backward) {
    ReducerBase& reducer = *pass_.reducer;
    const bool reduces = kind == PassKind::step;
    kind_ = kind;
    pass_.reduces = reduces;
    pass_.creates_graph = runs_backward && c10::GradMode::is_enabled();
    pass_.deferred.clear();
    pass_.raced.reset();
    if (settings_.front_end.before_pass) settings_.front_end.before_pass();
    if (std::exchange(pass_.shards_taken, false)) reducer.clear(pass_.stream());
    incomplete_ = table_.take_incomplete();
    table_.begin_pass();
    reducer.set_accumulating(true);  // what is there already says nothing of this pass's order
    bool cleared = true;
    table_.sweep([&](ParameterTable::Entry& entry, std::size_t index) {
      auto& [parameter, dense] = entry;
      const bool fits = table_.refresh(index);
      cleared = cleared && !ParameterTable::shown(entry).defined();
      if (reduces && parameter.was_updated()) progress_.note_write();
      if (!dense) return;
      if (fits) dense->begin_pass();
      if (!fits) dense->sit_out();
      if (reduces) parameter.follow_freezing(reducer, dense->memory().id());
    });
    if (cleared) progress_.note_cleared();
    if (!reduces) return progress_.note_pass(kind);
    if (pass_.mode == GradientMode::main_grad && progress_.updated_without_clearing() &&
        !std::exchange(warned_, true)) {
      pass_.access->channel().warn(
          "the parameters were updated, but their main grads were not cleared. An "
          "optimizer's zero_grad does not reach them: call the wrapper's.");
    }
    reducer.set_accumulating(false);
    if (const auto tag = progress_.tag(replicas_.is_on())) reducer.set_tag(*tag);
    overlap_.begin_step(runs_backward);
    if (runs_backward && settings_.shares_its_channel) note_parameters_in_graph();
  }

  /// In place of a pass, for a step in which this rank is out of data.
  void begin_joined() {
    pass_.reduces = true;
    table_.discard();
    table_.for_each_dense([](Gradient& gradient) { gradient.sit_out(); });
    overlap_.begin_step(false);
  }

  [[nodiscard]] PassKind kind() const noexcept { return kind_; }

  /// Whether the gradients hold a part of an earlier, accumulating pass that threw.
  [[nodiscard]] bool incomplete() const noexcept { return incomplete_; }

  bool before_accumulation(std::size_t index, const at::Tensor& incoming, bool hooked) {
    table_.arrive(index);
    const auto& [parameter, dense] = table_.entries()[index];
    if (!parameter.fits()) return false;
    return dense && dense->before_accumulation(incoming, hooked);
  }

  void after_accumulation(std::size_t index, const at::Tensor& incoming) {
    const auto& [parameter, dense] = table_.entries()[index];
    if (!dense || !parameter.fits()) return;
    dense->after_accumulation(incoming,
                              dense->lent() && (kernel_added(index) || !incoming.defined()));
    if (!pass_.reduces) return;
    overlap_.note_arrival(dense->memory().id());
    pass_.deferred.for_each_copied([&](ParamId id) { table_.dense(id).note_copied(); });
  }

  /// Throws `UsageError` if the pass has done something that spoils its step.
  void end(bool threw) {
    const std::optional<ParamId> interrupted = pass_.reduces ? overlap_.end_pass() : std::nullopt;
    bool all_fit = true;
    table_.sweep([&](ParameterTable::Entry& entry, std::size_t index) {
      const auto& dense = entry.dense;
      all_fit = all_fit && entry.parameter.fits();
      if (!dense || !entry.parameter.fits()) return;
      if (dense->lent() && pass_.reduces) overlap_.note_open_to_the_end(dense->memory().id());
      if (dense->lent() && kernel_added(index)) dense->after_accumulation({}, true);
      dense->end_pass(threw);
    });
    if (threw || !pass_.reduces) return;
    if (!all_fit) table_.require_no_stray_gradient();
    if (settings_.front_end.check_pass) settings_.front_end.check_pass();
    refuse(interrupted,
           "was being added to when a collective ran that earlier steps did not have there. Its "
           "bucket had to leave first, so the step is abandoned. The next step can run.");
    refuse(pass_.raced,
           "had its .grad written to in backward, when that may have been on its way to other "
           "ranks, so the step is abandoned. Write to it in the parameter's own hook, or after "
           "backward.");
  }

 private:
  void note_parameters_in_graph() {
    for (const auto& [parameter, dense] : table_.entries()) {
      if (dense && will_reach(parameter.accumulator().get()))
        overlap_.note_coming(dense->memory().id());
    }
  }

  bool kernel_added(std::size_t index) const {
    return settings_.front_end.take_added_mark && settings_.front_end.take_added_mark(index);
  }

  void refuse(std::optional<ParamId> id, const char* what) const {
    if (id) table_.entries()[table_.positions()[*id]].parameter.refuse(what);
  }

  Pass& pass_;
  ParameterTable& table_;
  Overlap& overlap_;
  LoopProgress& progress_;
  const ReplicaCheck& replicas_;
  const Settings& settings_;
  PassKind kind_ = PassKind::step;
  bool incomplete_ = false;
  bool warned_ = false;
};

}  // namespace gradsync::detail::autograd
