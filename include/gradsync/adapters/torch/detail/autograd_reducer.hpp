#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/pass_control.hpp"
#include "gradsync/adapters/torch/detail/shard_exchange.hpp"
#include "gradsync/bucketing/sharded.hpp"
#include "gradsync/checkpoint.hpp"

namespace gradsync::detail::autograd {

/// A reducer that autograd drives: each outermost backward pass accumulates, or is one step. It
/// takes the calls of the user and of autograd under one lock, and passes them to its parts.
/// The public calls are for between passes, except where they say otherwise.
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
    self->table_.on_new_accumulator([&owner = *self](std::size_t index, auto* node) {
      owner.listen_to_accumulator(index, node);
    });
    return self;
  }

  AutogradReducer(Key /*only for create*/, std::span<const NamedParameter> members,
                  backend::Any backend, Settings settings)
      : settings_(std::move(settings)),
        pass_{.mode = settings_.mode, .sharded = !settings_.shard_bounds.empty()},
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
  void set_reducing(bool on) noexcept { control_.set_reducing(on); }

  /// Of several reducers on the same parameters, only one is `active`. If that one is on other
  /// ranks, a pass through this one's outputs is refused. It may be called at any time.
  void set_active(bool active, bool rival_has_other_ranks) noexcept {
    set_listening(active);
    refuses_outputs_ = !active && rival_has_other_ranks;
  }

  /// See `ReplicaCheck::turn_on`. All ranks must call it alike.
  void check_replicas(bool equal_at_start) {
    const std::scoped_lock lock(mutex_);
    replicas_.turn_on(equal_at_start);
  }

  /// It may be called at any time.
  [[nodiscard]] bool checks_replicas() { return replicas_.is_on(); }

  void stop_checking_replicas() {
    const std::scoped_lock lock(mutex_);
    replicas_.turn_off();
  }

  /// Completes a step that a pass has left by throwing.
  void prepare() { (void)enter("this call"); }

  /// Before a forward with gradients: completes a step that a pass has left by throwing, and if the
  /// forward `trains`, broadcasts buffers. It does nothing while another thread is in a step.
  void before_forward(bool trains) {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    finish_what_threw();
    if (trains && !in_pass()) control_.broadcast_buffers(From::forward, control_.forwards().any());
  }

  /// From the wait of another reducer: takes this rank's part in the buffers' broadcast.
  void serve_broadcast() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock) control_.broadcast_buffers(From::elsewhere, true);
  }
  [[nodiscard]] const ForwardBroadcast& forward_broadcast() const noexcept { return broadcast_; }
  [[nodiscard]] bool has_live_forward() { return control_.forwards().any(); }

  /// Steps, and passes that were none. It may be called at any time.
  [[nodiscard]] std::uint64_t passes() { return progress_.passes(); }

  /// Tells the next pass whether to reduce, and makes any pass through `outputs` count. It takes no
  /// lock that a step holds. In backward it concerns only the nested passes through `outputs`.
  void note_forward(bool reduces, std::span<const at::Tensor> outputs) {
    if (!in_backward()) {
      control_.choice().note_forward(reduces);
      progress_.note_forward();
    }
    const auto forward = control_.forwards().add(reduces, in_backward());
    for (const at::Tensor& output : outputs) listen_to_output(output, forward);
  }

  /// In backward, for a reducer that was made after the pass began.
  void join_pass() {
    const std::scoped_lock lock(mutex_);
    control_.choice().note_forward(true);
    (void)enlist();
  }

  /// What an optimizer that is about to step would use.
  enum class Gradients : std::uint8_t {
    none,      ///< It has none, or a closure that has yet to compute them.
    new_ones,  ///< There has been a step since it last ran.
    unknown,   ///< There has not.
  };

  /// Before an optimizer's step. Gradients that came from no step get one now, unless they are
  /// local by `no_sync` or by `leaves_local`. Returns whether it has left them local for the
  /// latter. `coverage` is a hash of which parameters the optimizer has.
  bool before_optimizer_step(Gradients gradients, bool leaves_local, std::uint64_t coverage) {
    const auto lock = enter("an optimizer's step");
    table_.require_no_stray_gradient();
    const bool any = gradients != Gradients::none && table_.any_gradient();
    const bool unsynced =
        any && expects_step() && (gradients == Gradients::unknown || has_local_gradients());
    if (unsynced && !leaves_local &&
        unsynced_.claim_step(progress_.had_forward() || progress_.had_local_pass(), coverage)) {
      (void)step_without_pass(Stage::finish);
    }
    progress_.note_optimizer_step(any);
    control_.forwards().clear();
    return unsynced && leaves_local;
  }

  /// Whether a local pass has left gradients that the user has not asked to stay local.
  [[nodiscard]] bool has_local_gradients() {
    const std::scoped_lock lock(mutex_);
    return expects_step() && progress_.had_local_pass() && unsynced_.any_left_by_local_pass();
  }

  /// It does nothing while another thread is in a step.
  void after_optimizer_step() {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && !in_pass() && !capture_.is_wanted()) replicas_.after_optimizer_step();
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
    control_.step_without_pass(ending, as);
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

  void inherit_main_grad(std::size_t index, at::Tensor sum) {
    const auto lock = enter("inheriting a main grad");
    if (auto* const own = dynamic_cast<MainGrad*>(table_.entries()[index].dense.get()))
      own->inherit(std::move(sum));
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

  void broadcast(std::vector<NamedTensor> tensors, int root) {
    const auto lock = enter("a broadcast");
    state_.broadcast(std::move(tensors), root);
    replicas_.forget();
  }

  void track(std::vector<NamedTensor> buffers) {
    const auto lock = enter("tracking buffers");
    broadcast_.set_due(any_default(buffers));
    state_.track(std::move(buffers));
  }

  void rebase(std::span<const NamedTensor> buffers) {
    const std::scoped_lock lock(mutex_);
    state_.rebase(buffers);
  }

  /// Whether a pass has added to the gradients since the last step.
  [[nodiscard]] bool has_unreduced_pass() {
    const std::scoped_lock lock(mutex_);
    return progress_.accumulated() || progress_.had_local_pass();
  }

  /// See `Settings::shard_bounds`. The tensors may be views of the reducer's memory, which must be
  /// dropped before the next pass.
  std::vector<at::Tensor> take_shards() {
    const std::scoped_lock lock(mutex_);
    std::vector<at::Tensor> shards = table_.take_dense();
    reducer_.clear(pass_.stream());
    pass_.shards_taken = true;
    return shards;
  }

  /// Runs `work(ShardExchange&)`: between passes, or from `FrontEnd::begin_step` or `after_step`.
  template <class Work>
  auto exchange_shards(Work work) {
    const std::scoped_lock lock(mutex_);
    return work(shards_);
  }

  /// For the reducer that takes this one's place, even if this one has failed.
  std::vector<std::byte> save_replicated(std::uint64_t step) {
    const std::scoped_lock lock(mutex_);
    return save_replicated_state(reducer_, step);
  }

  /// Collective, before the first pass: goes on from `saved`, unless that is empty. From then on
  /// only `FrontEnd::agree_on_step` hears of a failure.
  void take_over(std::span<const std::byte> saved) {
    const std::scoped_lock lock(mutex_);
    if (!saved.empty()) restore_state(reducer_, saved, Restore::replicated, pass_.stream());
    access_.channel().drain();
    ChannelControl::defer_failure(access_.channel());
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
  using From = ForwardBroadcast::From;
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
    if (pass_.sharded) {
      settings_.bucketing = bucketing::Sharded<bucketing::Any>{
          std::move(settings_.bucketing), std::bind_front(&AutogradReducer::shards_of, this)};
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

  std::vector<Shard> shards_of(ParamId id, const Parameter& parameter, int ranks) const {
    const std::vector<std::size_t>& bounds = settings_.shard_bounds.at(table_.positions()[id]);
    const std::size_t parts = parameter.count() > bounds.back() ? 2 : 1;  // of a complex number
    std::vector<Shard> shards;
    for (std::size_t r = 0; std::cmp_less(r, ranks); ++r) {
      shards.push_back(
          {static_cast<int>(r), parts * bounds.at(r), parts * (bounds.at(r + 1) - bounds[r])});
    }
    return shards;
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

  [[nodiscard]] bool expects_step() const {
    return control_.reducing() && !progress_.accumulated() && reducer_.size() > 1 &&
           !capture_.used() && !capture_.is_wanted();
  }

  [[nodiscard]] bool trains() const override { return table_.any_trained(); }

  /// Collective.
  bool any_default(std::span<const NamedTensor> tensors) {
    std::uint64_t any = std::ranges::any_of(tensors, &NamedTensor::by_default) ? 1 : 0;
    if (reducer_.size() > 1) access_.channel().combine_bits({&any, 1});
    return any != 0;
  }

  void begin_pass() override {
    forget_accumulations();
    control_.begin_pass(outputs_in_pass());
  }

  void begin_concurrent_pass() override {
    control_.begin_concurrent_pass(outputs_in_pass(), accumulating());
  }

  void reach(const ForwardPass& forward) override {
    if (refuses_outputs_ && !in_pass()) {
      throw UsageError(
          "this backward pass belongs to a wrapper whose module has since had a forward through "
          "another wrapper, on another process group. Finish one wrapper's passes first.");
    }
    if (in_pass() && forward.in_backward && forward.reduces) control_.require_step(accumulating());
  }

  void drop_accumulation(std::size_t index) override {
    if (const auto& dense = table_.entries()[index].dense) dense->memory().drop_slot();
  }

  bool before_accumulation(std::size_t index, const at::Tensor& incoming, bool hooked) override {
    return backward_.before_accumulation(index, incoming, hooked);
  }

  void after_accumulation(std::size_t index, const at::Tensor& incoming) override {
    backward_.after_accumulation(index, incoming);
  }

  void end_pass(bool threw) override { control_.end_pass(threw); }
  void complete_pass(bool threw, bool alone) override { control_.complete_pass(threw, alone); }

  Settings settings_;
  Pass pass_;
  ParameterTable table_;
  AnyReducer reducer_;
  AdapterAccess access_{reducer_};
  ModuleState state_{access_.channel(), pass_.device};
  ShardExchange shards_{access_.channel(), pass_.device};
  SparseTables tables_{access_.channel(), table_.tables(), settings_.options};
  Overlap overlap_{reducer_, pass_.device, settings_, serial()};
  CapturedPasses capture_{access_, pass_.device};
  LoopProgress progress_;
  ForwardBroadcast broadcast_{access_.channel(), state_, pass_.device, settings_.front_end};
  ReplicaCheck replicas_{table_, access_.channel(), pass_.device, progress_};
  UnsyncedGradients unsynced_{table_};
  BackwardPass backward_{pass_, table_, overlap_, progress_, replicas_, settings_};
  StepFinisher::Parts parts_{state_, broadcast_, tables_, overlap_, capture_, replicas_, unsynced_};
  StepFinisher finisher_{pass_, table_, parts_, progress_, settings_};
  PassControl control_{pass_, table_, backward_, finisher_, parts_, progress_, settings_};
  std::atomic<bool> refuses_outputs_ = false;
};

}  // namespace gradsync::detail::autograd
