#pragma once

#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/reducer/launcher.hpp"

namespace gradsync::detail {

/// A reducer's state, and the calls that are made between steps. `ReducerBase` has their contracts.
class BetweenSteps {
 public:
  BetweenSteps(const BetweenSteps&) = delete;
  BetweenSteps& operator=(const BetweenSteps&) = delete;

  [[nodiscard]] Channel& channel() noexcept { return parts_.channel; }
  [[nodiscard]] Finalizer& finalizer() noexcept { return parts_.finalizer; }
  [[nodiscard]] std::span<const Parameter> parameters() const noexcept {
    return parts_.model.parameters();
  }
  [[nodiscard]] const Plan& plan() const noexcept { return parts_.schedule.plan(); }
  [[nodiscard]] const StepReport& report() const noexcept { return last_report_; }
  [[nodiscard]] int last_rank_with_data() noexcept {
    return launcher_.protocol().last_rank_with_data();
  }

  /// Whether the last `wait` threw on every rank, and left the reducer able to go on.
  [[nodiscard]] bool was_rejected() const noexcept {
    return phase_ == Phase::idle && peers_throw_too_;
  }

  /// Before `start_finish`.
  void set_note(AdapterNote note) {
    const Lock lock = enter("a note", Phase::open);
    parts_.declared.note = note;
  }
  /// Of the last step.
  [[nodiscard]] CombinedNote combined_note() noexcept {
    return launcher_.protocol().combined_note();
  }

  bool has_gradient(ParamId id) {
    const Lock lock = enter(id, "has_gradient", Phase::finishing);
    return phase_ == Phase::idle && parts_.intake[id].filled;
  }

  View gradient(ParamId id) {
    const Lock lock = enter(id, "gradient", Phase::idle);
    if (parts_.intake[id].filled) return parts_.finalizer.own_part(id);
    return {nullptr, 0, parts_.model.accumulation()[id], parts_.model.memory()};
  }

  Owner storage(ParamId id) {
    const Lock lock = enter(id, "storage", Phase::open);
    return parts_.schedule.gradients().owner(id);
  }

  Shard shard(ParamId id) {
    const Lock lock = enter(id, "shard", Phase::finishing);
    return parts_.model.shard_of(id, parts_.channel.rank());
  }

  View residual(ParamId id, Stream stream) {
    const Lock lock = enter(id, "residual", Phase::idle);
    const auto& residuals = parts_.schedule.residuals();
    if (!residuals || !residuals->has(id)) return {nullptr, 0, DType::f32, parts_.model.memory()};
    communicate("residual", stream, [&] { parts_.finalizer.settle_residuals(); });
    return residuals->view(id);
  }

  Norm norm(Stream stream) {
    const Lock lock = enter_with_norm("norm");
    Norm result;
    communicate("the norm", stream, [&] { result = parts_.finalizer.norm(); });
    return result;
  }

  View squared_norm(Stream stream) {
    const Lock lock = enter_with_norm("squared_norm");
    View result;
    communicate("the norm", stream, [&] { result = parts_.finalizer.squared_norm(); });
    return result;
  }

  void clip(double max_norm, Stream stream) {
    const Lock lock = enter_with_norm("clip");
    if (!(max_norm > 0)) throw UsageError(cat("clip needs a positive norm, not ", max_norm, "."));
    communicate("the norm", stream, [&] { parts_.finalizer.clip(max_norm); });
  }

  void synchronize() {
    const Lock lock = enter("synchronize", Phase::idle);
    parts_.channel.drain();
  }

  void broadcast_parameters(int root, Stream stream) {
    const Lock lock = enter("broadcast_parameters", Phase::idle);
    if (root < 0 || root >= parts_.channel.size()) {
      throw UsageError(
          cat("cannot broadcast from rank ", root, " of ", parts_.channel.size(), "."));
    }
    require_values(parts_.model, "broadcast_parameters");
    communicate("the broadcast of the parameters", stream, [&] {
      require_same(parts_.channel,
                   manifest_of(std::vector{cat("rank ", root, " as the root of a broadcast")}));
      broadcast_values(parts_.model, parts_.channel, parts_.schedule.scratch(), root);
    });
  }

  void all_gather_parameters(Stream stream) {
    const Lock lock = enter("all_gather_parameters", Phase::idle);
    if (!parts_.model.sharded()) return;  // every rank owns everything
    require_values(parts_.model, "all_gather_parameters");
    communicate("the all-gather of the parameters", stream, [&] {
      all_gather_values(parts_.model, parts_.channel, parts_.schedule, transfers_);
    });
  }

  void check_replicas(Stream stream) {
    const Lock lock = enter("check_replicas", Phase::idle);
    require_values(parts_.model, "check_replicas");
    compare_replicas(stream);
  }

  /// From now on each step must repeat the last one: its plan, its used set and its ranks.
  void pin() {
    const Lock lock = enter("capturing a step", Phase::open);
    if (last_report_.outcome != Outcome::reduced || last_report_.replanned) {
      throw UsageError(
          "a step can be captured only after one that was reduced and kept its plan. "
          "Run a few steps first.");
    }
    ++parts_.pinned;
  }

  void unpin() noexcept {
    const Lock lock(mutex_);
    --parts_.pinned;
  }

  /// For a graph that is replayed without our knowledge: from now on no gradient moves. Returns
  /// the other memory that a step uses, which a later plan may replace.
  Owner fix_addresses() {
    const Lock lock = enter("capturing a step", Phase::open);
    parts_.intake.promise_addresses();
    return parts_.schedule.scratch_owner();
  }

  /// The step's first collective waits for `stream`, and so joins its capture.
  void follow(Stream stream) {
    const Lock lock = enter("capturing a step", Phase::open);
    parts_.intake.streams().use(stream);
  }

  /// What the host knows of the gradients after a captured step, and so after each replay of it.
  struct Aftermath {
    std::vector<bool> filled;
    bool has_result = false;
    bool measured = false;
    double loss_scale = 1;
    StepReport report;
  };

  /// Queues all that the last step has put off, and makes `stream` wait for it.
  Aftermath settle(Stream stream) {
    const Lock lock = enter("ending a capture", Phase::idle);
    communicate("a capture", stream, [&] { parts_.finalizer.settle_residuals(); });
    Aftermath aftermath{
        {}, has_result_, parts_.finalizer.measured(), parts_.declared.loss_scale, last_report_};
    for (ParamId id = 0; id < parts_.model.size(); ++id) {
      aftermath.filled.push_back(parts_.intake[id].filled);
    }
    return aftermath;
  }

  /// Collective: a step whose device work is a captured one, which `launch` queues on `stream`.
  template <class LaunchGraph>
  const StepReport& replay(const Aftermath& aftermath, Stream stream, LaunchGraph launch) {
    const Lock lock = enter("replay", Phase::idle);
    Declaration& declared = parts_.declared;
    if (declared.weight != 1 || declared.loss_scale != aftermath.loss_scale) {
      throw UsageError("a replay keeps the weight and the loss scale that were captured.");
    }
    parts_.channel.check();
    const auto began = Clock::now();
    Seconds queuing{};
    try {
      communicate("a replay", stream, [&] { parts_.finalizer.settle_residuals(); });
      launch();
      queuing = Clock::now() - began;
      parts_.intake.streams().move_home(parts_.channel.stream());
      launcher_.protocol().replay();
    } catch (...) {
      parts_.channel.fail(std::current_exception());
      throw;
    }
    parts_.intake.assume_filled(aftermath.filled);
    parts_.finalizer.assume_measured(aftermath.measured);
    has_result_ = aftermath.has_result;
    report_replay(aftermath.report, began, queuing);
    declared = {.step = declared.step + 1, .loss_scale = declared.loss_scale};
    return last_report_;
  }

 protected:
  using Lock = std::unique_lock<std::mutex>;
  enum class Phase : std::uint8_t { idle, open, finishing };

  BetweenSteps(std::vector<Parameter> parameters, Options options, Policies policies)
      : parts_(std::move(parameters), std::move(options), policies),
        launcher_(parts_, std::move(policies.unused)),
        last_report_(parts_.report) {
    last_report_.unused.reserve(parts_.model.size());
    last_report_.late.reserve(parts_.model.size());
    if (parts_.options.broadcast_parameters) broadcast_parameters(0, {});
  }

  ~BetweenSteps() {
    launcher_.stop();
    const bool unwinding = std::uncaught_exceptions() > exceptions_ && !peers_throw_too_;
    if (phase_ == Phase::idle && !unwinding) return;
    parts_.channel.leave(unwinding ? "an exception destroyed its reducer"
                                   : "its reducer was destroyed in mid-step");
  }

  /// Throws if the reducer has failed or the step is past `latest`.
  void admit(const char* call, Phase latest) const {
    parts_.channel.throw_if_failed();
    if (phase_ > latest) throw UsageError(out_of_order(call), {parts_.declared.step});
  }

  /// Locks and admits.
  Lock enter(const char* call, Phase latest) {
    Lock lock(mutex_);
    admit(call, latest);
    return lock;
  }

  /// Also throws unless `id` is a parameter's.
  Lock enter(ParamId id, const char* call, Phase latest) {
    Lock lock(mutex_);
    parts_.channel.throw_if_failed();
    if (id >= parts_.model.size()) {
      throw UsageError(cat(call, " was given parameter ", id, ", but there are only ",
                           parts_.model.size(), " parameters."),
                       {parts_.declared.step});
    }
    if (phase_ > latest) misuse(id, "cannot be used now: ", out_of_order(call));
    return lock;
  }

  template <class... Words>
  [[noreturn, gnu::cold]] void misuse(ParamId id, const Words&... words) const {
    misuse_with(id, {words...});
  }

  [[noreturn, gnu::cold]] void misuse_with(ParamId id, MessageWords words) const {
    const std::string& name = parts_.model[id].name;
    throw UsageError(cat("step ", parts_.declared.step, " on rank ", parts_.channel.rank(), ": ",
                         quote(name), " ", join_words(words)),
                     {parts_.declared.step, {parts_.channel.rank()}, {name}});
  }

  void compare_replicas(Stream stream) {
    try {
      communicate("the replica check", stream,
                  [&] { check_values(parts_.model, parts_.channel, last_report_.step); });
    } catch (const DriftError&) {
      peers_throw_too_ = true;
      throw;
    }
  }

  Parts parts_;
  Launcher launcher_;
  std::mutex mutex_;
  Phase phase_ = Phase::idle;
  StepReport last_report_;
  bool has_result_ = false;       ///< A step has ended, and nothing was cleared since.
  bool peers_throw_too_ = false;  ///< The last error was thrown on every rank.

 private:
  [[nodiscard, gnu::cold]] std::string out_of_order(const char* call) const {
    return phase_ == Phase::finishing
               ? cat(call, " was called between start_finish and wait.")
               : cat(call, " was called in the middle of a step. Call finish first.");
  }

  /// A replay does what the captured step did, in its own time. One call queues all its buckets.
  void report_replay(const StepReport& captured, Clock::time_point began, Seconds queuing) {
    last_report_ = captured;
    last_report_.step = parts_.declared.step;
    last_report_.exposed = Clock::now() - began;
    last_report_.waited = last_report_.exposed - queuing;
    last_report_.hidden = {};
    for (BucketReport& bucket : last_report_.buckets) {
      if (bucket.time > Seconds::zero()) bucket.time = queuing;
    }
  }

  Lock enter_with_norm(const char* call) {
    Lock lock = enter(call, Phase::idle);
    if (!has_result_) throw UsageError(cat(call, " must come after finish and before clear."));
    return lock;
  }

  /// Runs work on the communication stream, after what is queued on `stream` and before what will
  /// be.
  template <class Work>
  void communicate(const char* what, Stream stream, Work work) {
    StreamOrder& streams = parts_.intake.streams();
    parts_.channel.begin({what, parts_.declared.step == 0 ? Activity::no_step : last_report_.step});
    streams.move_home(stream);
    streams.move_home(parts_.channel.stream());
    work();
    streams.move_home(stream);
  }

  std::vector<Transfer> transfers_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace gradsync::detail
