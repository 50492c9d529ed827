#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/graph_capture.hpp"
#include "gradsync/adapters/torch/detail/overlap.hpp"
#include "gradsync/adapters/torch/detail/parameter_table.hpp"
#include "gradsync/adapters/torch/detail/sparse_tables.hpp"
#include "gradsync/adapters/torch/detail/training_loop.hpp"

namespace gradsync::detail::autograd {

/// A reducer that autograd drives: each outermost backward pass accumulates, or is one step.
/// The public calls are for between passes, except where they say otherwise.
class Attachment final : public Listener {
  struct Key {};

 public:
  /// Collective.
  static std::shared_ptr<Attachment> create(std::span<const Member> members, backend::Any backend,
                                            Settings settings) {
    auto self =
        std::make_shared<Attachment>(Key{}, members, std::move(backend), std::move(settings));
    for (std::size_t index = 0; index < members.size(); ++index) {
      const NodePointer& node = self->roster_.entries()[index].parameter.accumulator();
      if (node) self->listen_to_accumulator(*node, index);
    }
    return self;
  }

  Attachment(Key /*only for create*/, std::span<const Member> members, backend::Any backend,
             Settings settings)
      : settings_(std::move(settings)),
        pass_{.place = settings_.place},
        roster_(members, pass_),
        reducer_(make_reducer(std::move(backend))),
        channel_(Access::step(reducer_).channel()),
        state_(channel_, pass_.device),
        tables_(channel_, roster_.tables(), settings_.options),
        overlap_(reducer_, pass_.device, settings_, serial()),
        capture_(reducer_, pass_.device) {
    pass_.reducer = &reducer_;
  }

  [[nodiscard]] const ReducerBase& reducer() const noexcept { return reducer_; }
  [[nodiscard]] const std::vector<std::size_t>& positions() const noexcept {
    return roster_.positions();
  }
  [[nodiscard]] int last_rank_with_data() { return Access::step(reducer_).last_rank_with_data(); }

  /// While off, passes only accumulate. It may be called at any time.
  void set_reducing(bool on) noexcept { reducing_ = on; }

  /// Completes a step that a pass has left by throwing, and checks the parameters.
  void prepare() {
    const auto lock = enter("forward");
    roster_.require_attached();
  }

  /// Tells the next pass whether to reduce, and makes any pass through `outputs` count.
  void note_forward(bool reduces, std::span<const at::Tensor> outputs) {
    const std::scoped_lock lock(mutex_);
    choice_.note_forward(reduces);
    progress_.note_forward();
    for (const at::Tensor& output : outputs) listen_to_output(output);
  }

  /// One with a closure has yet to compute the gradients that it will use.
  void note_optimizer_step(bool has_closure) {
    const auto lock = enter("an optimizer's step");
    roster_.require_attached();
    progress_.note_optimizer_step(!has_closure && roster_.any_gradient());
  }

  void set_weight(double weight) {
    const auto lock = enter("set_weight");
    reducer_.set_weight(weight);
    weight_ = weight;
  }

  /// A step with no backward pass: what the gradients hold is this rank's part.
  const StepReport& step_without_pass(Ending ending, Joined as = Joined::excluded) {
    const auto lock = enter("a step without a backward pass");
    const c10::InferenceMode ordinary(false);  // the gradients outlive the caller's mode
    const c10::NoGradGuard no_graph;
    if (capture_.is_wanted()) throw UsageError("a step with no backward pass cannot be captured.");
    if (ending == Ending::joined) {
      roster_.discard();
      weight_ = as == Joined::zeros ? 1 : 0;
      reducer_.clear(pass_.stream());
      reducer_.set_weight(weight_);
      overlap_.begin_step(false);
      stage_ = Stage::to_join;
    } else {
      (void)choice_.take(true);
      begin(true, false);
      end_pass(ending == Ending::abandon);
    }
    settle();
    return reducer_.report();
  }

  [[nodiscard]] bool has_graph() const {
    const std::scoped_lock lock(mutex_);
    return capture_.has_graph();
  }

  /// Why the last step's buckets waited for the end of backward, or null.
  [[nodiscard]] const char* overlap_off_because() const noexcept { return overlap_.off_because(); }
  [[nodiscard]] bool has_report() const noexcept { return has_report_; }

  const StepReport& report() {
    const auto lock = enter("report");
    return reducer_.report();
  }

  void clear() {
    const auto lock = enter("zero_grad");
    roster_.discard();
    reducer_.clear(pass_.stream());
  }

  void clear_main_grad(std::size_t index) {
    const auto lock = enter("clearing a main grad");
    if (auto& dense = roster_.entries()[index].dense) dense->clear();
  }

  /// In backward, memory to add to. So too in a forward pass, which may keep it for backward.
  /// Otherwise the sum so far, or none.
  at::Tensor main_grad(std::size_t index, bool in_forward) {
    const std::scoped_lock lock(mutex_);
    auto& [parameter, dense] = roster_.entries()[index];
    if (!dense) return {};
    if (!torch::autograd::get_current_node()) {
      if (in_backward()) return dense->main_grad();
      finish_what_threw();
      return in_forward && parameter.tensor().requires_grad() ? dense->pin() : dense->main_grad();
    }
    // A kernel must find something to add to even where its result is not wanted.
    return will_run(parameter.accumulator()) && enlist() ? dense->lend() : dense->spare();
  }

  void broadcast(std::span<const NamedTensor> tensors, int root) {
    const auto lock = enter("a broadcast");
    state_.broadcast(tensors, root);
  }

  void track(std::span<const NamedTensor> buffers) {
    const auto lock = enter("tracking buffers");
    state_.track(buffers);
  }

  void rebase(std::span<const NamedTensor> buffers) {
    const std::scoped_lock lock(mutex_);
    state_.rebase(buffers);
  }

  /// Tells the peers that this rank is gone, so that they do not wait for the deadline.
  void leave(const std::string& reason) {
    const std::scoped_lock lock(mutex_);
    if (stage_ == Stage::idle && !in_pass()) channel_.leave(reason.c_str());
  }

  [[noreturn]] void rethrow() const override {
    if (settings_.rethrow) settings_.rethrow();
    throw;
  }

 private:
  using AnyReducer = Reducer<bucketing::Any, precision::Any, unused::KeepAbsent, backend::Any>;
  enum class Stage : std::uint8_t { idle, to_finish, to_abandon, to_join, started };

  AnyReducer make_reducer(backend::Any backend) {
    for (const auto& [parameter, dense] : roster_.entries()) {
      if (parameter.accumulator() && has_listener(*parameter.accumulator())) {
        parameter.refuse("is synchronised by another reducer already.");
      }
    }
    if (settings_.bucketing.sharded()) {
      throw UsageError("a sharded gradient cannot be a parameter's .grad. Use another bucketing.");
    }
    if (backend.device().memory() != memory_of(pass_.device)) {
      throw UsageError(cat("the parameters are on ", pass_.device.str(),
                           ", but the backend works on ",
                           gradsync::name_of(backend.device().memory()), " memory."));
    }
    Options options = settings_.options;
    options.launch = Launch::manual;  // so that nothing leaves in the middle of our bookkeeping
    options.broadcast_parameters = false;
    precision::Any precision = pass_.place == Place::main_grad
                                   ? precision::Any(precision::MainGrad{std::move(settings_.wire)})
                                   : precision::Any(precision::Native{std::move(settings_.wire)});
    return {roster_.take_description(), std::move(backend), std::move(options),
            std::move(settings_.bucketing), std::move(precision)};
  }

  std::unique_lock<std::recursive_mutex> enter(const char* what) {
    std::unique_lock lock(mutex_);
    finish_what_threw();
    if (in_pass() && in_backward()) {
      throw UsageError(cat(what,
                           " must wait until backward has returned: the gradients are not "
                           "reduced before that."));
    }
    return lock;
  }

  void finish_what_threw() {
    end_orphaned_pass();
    settle();
  }

  [[nodiscard]] bool trains() const override { return roster_.any_trained(); }

  void begin_pass() override {
    settle();
    const bool reduces = choice_.take(reducing_);
    if (capture_.is_wanted()) {
      if (reduces) tables_.refuse_capture();
      capture_.begin(reduces, state_.memory());
    }
    try {
      begin(reduces, true);
    } catch (...) {
      capture_.end();
      throw;
    }
  }

  void begin(bool reduces, bool has_pass) {
    pass_.reduces = reduces;
    pass_.deferred.clear();
    spoiled_ = roster_.take_suspicion();
    roster_.begin_pass();
    reducer_.set_accumulating(true);  // what is there already says nothing of this pass's order
    bool cleared = true;
    roster_.sweep([&](Roster::Entry& entry, std::size_t /*index*/) {
      auto& [parameter, dense] = entry;
      parameter.require_attached();
      cleared = cleared && !Roster::shown(entry).defined();
      if (reduces && parameter.was_updated()) progress_.note_update();
      if (!dense) return;
      dense->reconcile();
      if (reduces) parameter.follow_freezing(reducer_, dense->id());
    });
    if (cleared) progress_.note_cleared();
    if (!reduces) return progress_.note_accumulation();
    if (pass_.place == Place::main_grad && progress_.updated_without_clearing())
      warn_of_stale_sums();
    reducer_.set_accumulating(false);
    reducer_.set_tag(progress_.tag());
    if (settings_.begin_step) settings_.begin_step();
    overlap_.begin_step(has_pass);
  }

  void warn_of_stale_sums() {
    if (std::exchange(warned_, true)) return;
    channel_.watch().warn(
        "the parameters were updated, but their main grads were not cleared. An "
        "optimizer's zero_grad does not reach them: call the wrapper's.");
  }

  bool before_accumulation(std::size_t index, const at::Tensor& incoming, bool unwatched) override {
    roster_.arrive(index);
    auto& dense = roster_.entries()[index].dense;
    if (!dense) return false;
    if (unwatched && dense->intercept(incoming)) return true;
    dense->before();
    return false;
  }

  void after_accumulation(std::size_t index, const at::Tensor& incoming) override {
    auto& dense = roster_.entries()[index].dense;
    if (!dense) return;
    dense->after(dense->lent() && (take_added_mark(index) || !incoming.defined()));
    if (!pass_.reduces) return;
    overlap_.note_arrival(dense->id());
    pass_.deferred.for_each_copied([&](ParamId id) { roster_.dense(id).note_copied(); });
  }

  bool take_added_mark(std::size_t index) {
    return settings_.take_added_mark && settings_.take_added_mark(index);
  }

  void end_pass(bool threw) override {
    std::exception_ptr error;
    try {
      capture_.within([&] { collect(threw); });
    } catch (...) {
      error = std::current_exception();
    }
    const bool dropped = threw || spoiled_ || error;
    if (pass_.reduces) {
      if (dropped) roster_.discard();
      stage_ = dropped ? Stage::to_abandon : Stage::to_finish;
      // A GPU's communicators need one order on all ranks, including those that call `take_part`.
      const bool takes_turns = settings_.shares_its_channel || is_gpu(pass_.device);
      if (!takes_turns) start();
    } else {
      if (dropped) roster_.suspect();
      capture_.within([&] { capture_.end(); });
    }
    if (error) std::rethrow_exception(error);
  }

  void collect(bool threw) {
    const std::optional<ParamId> interrupted = pass_.reduces ? overlap_.end_pass() : std::nullopt;
    roster_.sweep([&](Roster::Entry& entry, std::size_t index) {
      auto& [parameter, dense] = entry;
      if (!dense) return;
      if (dense->lent() && pass_.reduces) overlap_.note_open_to_the_end(dense->id());
      if (dense->lent() && take_added_mark(index)) dense->after(true);
      if (threw) {
        dense->interrupt();
      } else if (interrupted == dense->id()) {
        parameter.refuse(
            "was being added to when a collective ran that earlier steps did not have there. Its "
            "bucket had to leave first, so the step is abandoned. The next step can run.");
      } else if (!dense->collect()) {
        parameter.refuse(
            "had its .grad written to in backward, when that may have been on its way to "
            "other ranks, so the step is abandoned. Write to it in the parameter's own "
            "hook, or after backward.");
      }
    });
  }

  void start() {
    if (stage_ == Stage::idle || stage_ == Stage::started) return;
    const Stage stage = std::exchange(stage_, Stage::started);
    const Ending ending = stage == Stage::to_abandon ? Ending::abandon
                          : stage == Stage::to_join  ? Ending::joined
                                                     : Ending::normal;
    or_fail([&] {
      const bool lists = settings_.list_buffers && ending != Ending::abandon && channel_.size() > 1;
      const std::uint64_t buffers = lists ? state_.announce(settings_.list_buffers()) : 0;
      Step& step = Access::step(reducer_);
      step.set_note({buffers, overlap_.before_finish()});
      step.start_finish(pass_.stream(), ending);
    });
  }

  void complete_pass(bool threw, bool alone) override {
    // A GPU's step goes on only while its caller waits, and later calls may come in any order.
    const bool waits = !threw || settings_.shares_its_channel || capture_.active() ||
                       (is_gpu(pass_.device) && !alone);
    waits ? settle() : start();
  }

  /// Waits for a step that has ended, and shows its result.
  void settle() {
    if (stage_ == Stage::idle) return;
    capture_.within([&] {
      start();
      stage_ = Stage::idle;
      or_fail([&] { publish(reducer_.wait(pass_.stream())); });
      capture_.end();
    });
  }

  /// Runs a part of a step's end.
  template <class Work>
  void or_fail(Work work) {
    try {
      work();
    } catch (...) {
      stage_ = Stage::idle;
      overlap_.leave();
      roster_.discard();
      // Peers may be in a collective that this rank will now never join.
      const bool goes_on = capture_.active() && Access::step(reducer_).was_rejected();
      if (!goes_on) channel_.fail(std::current_exception());
      capture_.end();
      throw;
    }
  }

  void publish(const StepReport& report) {
    const bool reduced = report.outcome == Outcome::reduced;
    const double weight = std::exchange(weight_, 1);
    progress_.end_step(reduced);
    has_report_ = true;
    const CombinedNote note = Access::step(reducer_).combined_note();
    overlap_.after_step(report, note.flags);
    if (report.outcome == Outcome::abandoned) {
      channel_.watch().warn(cat("step ", report.step, " was abandoned by ",
                                rank_list(report.abandoned_by), ", so it has no gradients."));
      // A rank that threw has dropped its gradients, and may have new ones by now.
      if (std::ranges::binary_search(report.abandoned_by, channel_.rank())) return;
    }
    if (!reduced) return roster_.discard();
    roster_.for_each_dense([](Gradient& gradient) { gradient.publish(); });
    if (pass_.place == Place::copy) reducer_.clear(pass_.stream());
    tables_.reduce(weight, report.step);
    if (channel_.size() == 1) return;
    std::vector<NamedTensor> buffers;
    if (settings_.end_step)
      buffers = settings_.end_step(channel_.rank() == first_rank_with_data(report, channel_.size()),
                                   capture_.used());
    state_.apply_rules(buffers, report, note.fingerprints_differ);
  }

  Settings settings_;
  Pass pass_;
  Roster roster_;
  AnyReducer reducer_;
  Channel& channel_;
  State state_;
  Tables tables_;
  Overlap overlap_;
  GraphCapture capture_;
  SyncChoice choice_;
  Progress progress_;
  Stage stage_ = Stage::idle;
  double weight_ = 1;
  std::atomic<bool> reducing_ = true;
  bool spoiled_ = false;  ///< The gradients hold a part of an accumulating pass that threw.
  bool warned_ = false;
  bool has_report_ = false;
};

}  // namespace gradsync::detail::autograd
