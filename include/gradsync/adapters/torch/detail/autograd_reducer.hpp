#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/backward_pass.hpp"
#include "gradsync/adapters/torch/detail/step_finisher.hpp"

namespace gradsync::detail::autograd {

/// A reducer that autograd drives: each outermost backward pass accumulates, or is one step. It
/// takes the calls of the user and of autograd under one lock, and passes them to `BackwardPass`
/// and `StepFinisher`. The public calls are for between passes, except where they say otherwise.
class AutogradReducer final : public Listener {
  struct Key {};

 public:
  using Stage = StepFinisher::Stage;

  /// Collective.
  static std::shared_ptr<AutogradReducer> create(std::span<const NamedParameter> members,
                                                 backend::Any backend, Settings settings) {
    auto self =
        std::make_shared<AutogradReducer>(Key{}, members, std::move(backend), std::move(settings));
    std::vector<torch::autograd::Node*> nodes;
    for (const auto& entry : self->table_.entries())
      nodes.push_back(entry.parameter.accumulator().get());
    self->listen_to_accumulators(std::move(nodes));
    return self;
  }

  AutogradReducer(Key /*only for create*/, std::span<const NamedParameter> members,
                  backend::Any backend, Settings settings)
      : settings_(std::move(settings)),
        pass_{.mode = settings_.mode},
        table_(members, pass_),
        reducer_(make_reducer(std::move(backend))) {
    pass_.reducer = &reducer_;
    pass_.access = &access_;
    pass_.ordered = overlap_.ordered();
  }

  [[nodiscard]] const ReducerBase& reducer() const noexcept { return reducer_; }
  [[nodiscard]] const std::vector<std::size_t>& positions() const noexcept {
    return table_.positions();
  }
  [[nodiscard]] int last_rank_with_data() { return access_.last_rank_with_data(); }

  /// While off, passes only accumulate. It may be called at any time.
  void set_reducing(bool on) noexcept { reducing_ = on; }

  /// Completes a step that a pass has left by throwing, and checks the parameters.
  void prepare() {
    const auto lock = enter("forward");
    table_.require_attached();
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
    table_.require_attached();
    progress_.note_optimizer_step(!has_closure && table_.any_gradient());
  }

  void set_weight(double weight) {
    const auto lock = enter("set_weight");
    finisher_.set_weight(weight);
  }

  /// A step with no backward pass: what the gradients hold is this rank's part.
  const StepReport& step_without_pass(Stage ending, Joined as = Joined::excluded) {
    const auto lock = enter("a step without a backward pass");
    const c10::InferenceMode ordinary(false);  // the gradients outlive the caller's mode
    const c10::NoGradGuard no_graph;
    if (capture_.is_wanted()) throw UsageError("a step with no backward pass cannot be captured.");
    if (ending == Stage::join) {
      table_.discard();
      finisher_.set_weight(as == Joined::zeros ? 1 : 0);
      overlap_.begin_step(false);
      finisher_.schedule(ending);
    } else {
      (void)choice_.take(true);
      backward_.begin(true, false);
      end_pass(ending == Stage::abandon);
    }
    finisher_.complete();
    return reducer_.report();
  }

  [[nodiscard]] bool has_graph() const {
    const std::scoped_lock lock(mutex_);
    return capture_.has_graph();
  }

  /// Why the last step's buckets waited for the end of backward, or null.
  [[nodiscard]] const char* overlap_off_because() const noexcept { return overlap_.off_because(); }
  [[nodiscard]] bool has_report() const noexcept { return finisher_.has_report(); }

  const StepReport& report() {
    const auto lock = enter("report");
    return reducer_.report();
  }

  void clear() {
    const auto lock = enter("zero_grad");
    table_.discard();
    reducer_.clear(pass_.stream());
  }

  void clear_main_grad(std::size_t index) {
    const auto lock = enter("clearing a main grad");
    if (const auto& dense = table_.entries()[index].dense) {
      dense->memory().clear();
      dense->discard();
    }
  }

  /// In backward, memory to add to. So too in a forward pass, which may keep it for backward.
  /// Otherwise the sum so far, or none.
  at::Tensor main_grad(std::size_t index, bool in_forward) {
    const std::scoped_lock lock(mutex_);
    const auto& [parameter, dense] = table_.entries()[index];
    auto* const sum = dynamic_cast<MainGrad*>(dense.get());
    if (sum == nullptr) return {};
    if (!torch::autograd::get_current_node()) {
      if (in_backward()) return sum->shown();
      finish_what_threw();
      return in_forward && parameter.tensor().requires_grad() ? sum->lend_for_good() : sum->shown();
    }
    // A kernel must find something to add to even where its result is not wanted.
    return will_run(parameter.accumulator().get()) && enlist() ? sum->lend()
                                                               : sum->memory().zeros();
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
    if (finisher_.idle() && !in_pass()) access_.channel().leave(reason.c_str());
  }

  [[noreturn]] void rethrow() const override {
    if (settings_.front_end.rethrow) settings_.front_end.rethrow();
    throw;
  }

 private:
  using AnyReducer = Reducer<bucketing::Any, precision::Any, unused::KeepAbsent, backend::Any>;

  AnyReducer make_reducer(backend::Any backend) {
    for (const auto& [parameter, dense] : table_.entries()) {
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
    precision::Any precision = pass_.mode == GradientMode::main_grad
                                   ? precision::Any(precision::MainGrad{std::move(settings_.wire)})
                                   : precision::Any(precision::Native{std::move(settings_.wire)});
    return {table_.take_description(settings_.options.check_replicas_every > 0), std::move(backend),
            std::move(options), std::move(settings_.bucketing), std::move(precision)};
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
    finisher_.complete();
  }

  [[nodiscard]] bool trains() const override { return table_.any_trained(); }

  void begin_pass() override {
    finisher_.complete();
    const bool reduces = choice_.take(reducing_);
    if (capture_.is_wanted()) {
      if (reduces) tables_.refuse_capture();
      capture_.begin(reduces, state_.memory());
    }
    try {
      backward_.begin(reduces, true);
    } catch (...) {
      capture_.end();
      throw;
    }
  }

  bool before_accumulation(std::size_t index, const at::Tensor& incoming, bool hooked) override {
    return backward_.before_accumulation(index, incoming, hooked);
  }

  void after_accumulation(std::size_t index, const at::Tensor& incoming) override {
    backward_.after_accumulation(index, incoming);
  }

  void end_pass(bool threw) override {
    std::exception_ptr error;
    try {
      capture_.within([&] { backward_.end(threw); });
    } catch (...) {
      error = std::current_exception();
    }
    const bool dropped = threw || backward_.incomplete() || error;
    if (pass_.reduces) {
      if (dropped) table_.discard();
      finisher_.schedule(dropped ? Stage::abandon : Stage::finish);
      // A GPU's communicators need one order on all ranks, including those that call `take_part`.
      const bool takes_turns = settings_.shares_its_channel || is_gpu(pass_.device);
      if (!takes_turns) finisher_.start();
    } else {
      if (dropped) table_.mark_incomplete();
      capture_.within([&] { capture_.end(); });
    }
    if (error) std::rethrow_exception(error);
  }

  void complete_pass(bool threw, bool alone) override {
    // A GPU's step goes on only while its caller waits, and later calls may come in any order.
    const bool waits = !threw || settings_.shares_its_channel || capture_.active() ||
                       (is_gpu(pass_.device) && !alone);
    waits ? finisher_.complete() : finisher_.start();
  }

  Settings settings_;
  Pass pass_;
  ParameterTable table_;
  AnyReducer reducer_;
  AdapterAccess access_{reducer_};
  ModuleState state_{access_.channel(), pass_.device};
  SparseTables tables_{access_.channel(), table_.tables(), settings_.options};
  Overlap overlap_{reducer_, pass_.device, settings_, serial()};
  CapturedPasses capture_{access_, pass_.device};
  SyncChoice choice_;
  LoopProgress progress_;
  BackwardPass backward_{pass_, table_, overlap_, progress_, settings_};
  StepFinisher finisher_{pass_, table_, state_, tables_, overlap_, capture_, progress_, settings_};
  std::atomic<bool> reducing_ = true;
};

}  // namespace gradsync::detail::autograd
