#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/loop.hpp"
#include "gradsync/adapters/torch/roster.hpp"
#include "gradsync/adapters/torch/tables.hpp"
#include "gradsync/bucketing/by_arrival.hpp"

namespace gradsync::detail::autograd {

/// How an attachment is set up. Each callback is optional.
struct Settings {
  Options options{};
  Place place = Place::view;
  bucketing::Any bucketing = bucketing::ByArrival{};
  wire::Any wire{};
  /// The wire uses a channel that others use too, so nothing else may run while a step is ending.
  bool shares_its_channel = false;
  /// Called as a step begins. It returns whether buckets may leave while backward runs.
  std::function<bool()> begin_step{};
  /// Called after a step that was reduced, with whether broadcasts come from this rank. It returns
  /// the buffers to apply rules to, or on every rank nothing.
  std::function<std::optional<std::vector<NamedTensor>>(bool is_root)> end_step{};
  /// Whether a kernel says that it has added to this parameter's main grad. It resets the mark.
  std::function<bool(std::size_t)> take_added_mark{};
  /// Throws the exception in flight in the form in which it should leave `backward`.
  std::function<void()> rethrow{};
};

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
        overlap_(settings_.options.launch == Launch::automatic) {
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
    if (ending == Ending::joined) {
      roster_.discard();
      weight_ = as == Joined::zeros ? 1 : 0;
      reducer_.start_joined(as, pass_.stream());
      stage_ = Stage::started;
    } else {
      (void)choice_.take(true);
      begin(true);
      end_pass(ending == Ending::abandon);
    }
    settle();
    return reducer_.report();
  }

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
    if (!will_run(parameter.accumulator())) return dense->spare();
    enlist();
    return dense->lend();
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
  enum class Stage : std::uint8_t { idle, to_finish, to_abandon, started };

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
    begin(choice_.take(reducing_));
  }

  void begin(bool reduces) {
    pass_.reduces = reduces;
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
    if (settings_.begin_step) overlap_ = settings_.begin_step();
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
    if (pass_.reduces && overlap_) reducer_.launch_ready();
  }

  bool take_added_mark(std::size_t index) {
    return settings_.take_added_mark && settings_.take_added_mark(index);
  }

  void end_pass(bool threw) override {
    std::exception_ptr error;
    try {
      collect(threw);
    } catch (...) {
      error = std::current_exception();
    }
    const bool dropped = threw || spoiled_ || error;
    if (pass_.reduces) {
      if (dropped) roster_.discard();
      stage_ = dropped ? Stage::to_abandon : Stage::to_finish;
      // A GPU's communicators need one order on all ranks, including those that call `take_part`.
      const bool takes_turns = settings_.shares_its_channel || is_gpu(pass_.device);
      if (!takes_turns || error) start();
    } else if (dropped) {
      roster_.suspect();
    }
    if (error) std::rethrow_exception(error);
  }

  void collect(bool threw) {
    roster_.sweep([&](Roster::Entry& entry, std::size_t index) {
      auto& [parameter, dense] = entry;
      if (!dense) return;
      if (dense->lent() && take_added_mark(index)) dense->after(true);
      if (threw) {
        dense->interrupt();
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
    const bool abandon = std::exchange(stage_, Stage::started) == Stage::to_abandon;
    abandon ? reducer_.start_abandon(pass_.stream()) : reducer_.start_finish(pass_.stream());
  }

  void complete_pass(bool threw, bool alone) override {
    // A GPU's step goes on only while its caller waits, and later calls may come in any order.
    const bool waits = !threw || settings_.shares_its_channel || (is_gpu(pass_.device) && !alone);
    waits ? settle() : start();
  }

  /// Waits for a step that has ended, and shows its result.
  void settle() {
    if (stage_ == Stage::idle) return;
    try {
      start();
      stage_ = Stage::idle;
      publish(reducer_.wait(pass_.stream()));
    } catch (...) {
      stage_ = Stage::idle;
      roster_.discard();
      // Peers may be in a collective that this rank will now never join.
      channel_.fail(std::current_exception());
      throw;
    }
  }

  void publish(const StepReport& report) {
    const bool reduced = report.outcome == Outcome::reduced;
    const double weight = std::exchange(weight_, 1);
    progress_.end_step(reduced);
    has_report_ = true;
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
    if (!settings_.end_step || channel_.size() == 1) return;
    const auto buffers = settings_.end_step(channel_.rank() == State::root_after(report));
    if (buffers) state_.apply_rules(*buffers, report);
  }

  Settings settings_;
  Pass pass_;
  Roster roster_;
  AnyReducer reducer_;
  Channel& channel_;
  State state_;
  Tables tables_;
  SyncChoice choice_;
  Progress progress_;
  Stage stage_ = Stage::idle;
  double weight_ = 1;
  std::atomic<bool> reducing_ = true;
  bool overlap_;
  bool spoiled_ = false;  ///< The gradients hold a part of an accumulating pass that threw.
  bool warned_ = false;
  bool has_report_ = false;
};

}  // namespace gradsync::detail::autograd
