#pragma once

#include <cstdint>
#include <exception>
#include <mutex>
#include <string>
#include <utility>

#include "gradsync/detail/comm/step_protocol.hpp"
#include "gradsync/detail/plan/gradient_check.hpp"
#include "gradsync/detail/reducer/local_gradients.hpp"

namespace gradsync::detail {

enum class Phase : std::uint8_t {
  idle,       ///< Between steps.
  open,       ///< From a step's first contribution or launch.
  finishing,  ///< From `start_finish` until `wait` returns.
  updating,   ///< Between steps, while an optimizer runs its rule.
};

/// Runs work that cannot be undone if a GPU fails in the middle of it.
template <class Work>
void on_device(Channel& channel, Work work) {
  try {
    work();
  } catch (...) {
    if (channel.device().memory() != Memory::host) channel.fail(std::current_exception());
    throw;
  }
}

/// The reducer's lock, the phase of its step, and what this rank has declared about that step.
/// Each public call of a reducer begins with `enter`, which refuses calls that are out of order.
class StepState {
 public:
  using Lock = std::unique_lock<std::mutex>;

  StepState(Channel& channel, const Model& model, const Plan& plan, const LocalGradients& local,
            Reduction reduction)
      : channel_(channel), model_(model), plan_(plan), local_(local), reduction_(reduction) {
    for (StepReport* report : {&report_, &last_report_}) {
      report->unused.reserve(model.size());
      report->late.reserve(model.size());
    }
  }

  [[nodiscard]] Lock lock() { return Lock(mutex_); }

  /// Throws if the reducer has failed or the step is past `latest`.
  void admit(const char* call, Phase latest) const {
    throw_if_failed(latest);
    if (phase_ > latest) throw UsageError(out_of_order(call), {step()});
  }

  /// Locks and admits.
  Lock enter(const char* call, Phase latest) {
    Lock held = lock();
    admit(call, latest);
    return held;
  }

  /// Also throws unless `id` is a parameter's.
  Lock enter(ParamId id, const char* call, Phase latest) {
    Lock held = lock();
    throw_if_failed(latest);
    if (id >= model_.size()) {
      throw UsageError(cat(call, " was given parameter ", id, ", but there are only ",
                           model_.size(), " parameters."),
                       {step()});
    }
    if (phase_ > latest) misuse(id, "cannot be used now: ", out_of_order(call));
    return held;
  }

  template <class... Words>
  [[noreturn, gnu::cold]] void misuse(ParamId id, const Words&... words) const {
    throw_misuse(step(), channel_.rank(), model_[id], {words...});
  }

  [[nodiscard]] Phase phase() const noexcept { return phase_; }
  [[nodiscard]] std::uint64_t step() const noexcept { return declared_.step; }
  [[nodiscard]] const Declaration& declared() const noexcept { return declared_; }
  /// The report that the current step fills in, and the one that the caller sees.
  [[nodiscard]] StepReport& report() noexcept { return report_; }
  [[nodiscard]] const StepReport& last_report() const noexcept { return last_report_; }
  [[nodiscard]] StepReport& last_report() noexcept { return last_report_; }

  /// Between steps: labels the next collectives with the last step, if there has been one.
  void label(const char* what) noexcept {
    channel_.label({what, step() == 0 ? Activity::no_step : step() - 1});
  }

  // Declarations

  void set_weight(double weight) { declared_.set_weight(weight, reduction_); }
  void set_tag(std::uint64_t tag) noexcept { declared_.tag = tag; }
  void set_note(AdapterNote note) noexcept { declared_.note = note; }

  void set_loss_scale(double scale) {
    Declaration::check_loss_scale(scale);
    if (phase_ == Phase::open) require_can_carry(scale);
    declared_.loss_scale = scale;
  }

  /// A gradient may hold half a contribution. Unless it is cleared, the step ends as abandoned.
  void set_spoiled(bool spoiled) noexcept { spoiled_ = spoiled; }
  [[nodiscard]] bool spoiled() const noexcept { return spoiled_; }

  // Transitions

  /// From idle to open, unless a step is open already.
  void open(bool check_carried = true) {
    if (phase_ != Phase::idle) return;
    if (check_carried) require_can_carry(declared_.loss_scale);
    channel_.check();
    report_.buckets.assign(plan_.size(), {});
    phase_ = Phase::open;
  }

  /// To finishing.
  void begin_finishing(Ending ending, bool any_launched) {
    open(ending != Ending::abandon);
    declared_.finish_began = Clock::now();
    declared_.ending = ending;
    if (ending == Ending::joined) declared_.out_of_data = true;  // nothing has been launched
    // Whatever a failed backward has left need not be sent.
    if (ending == Ending::abandon && !any_launched) declared_.weight = 0;
    phase_ = Phase::finishing;
  }

  /// To idle, with the next step's number. It publishes the report.
  void end_step() noexcept {
    std::swap(last_report_, report_);
    declared_.next_step();
    phase_ = Phase::idle;
    spoiled_ = false;
  }

  /// From idle to updating, or back.
  void set_updating(bool on) noexcept { phase_ = on ? Phase::updating : Phase::idle; }

  /// Between steps: goes on from another reducer's step.
  void resume(std::uint64_t step, double loss_scale) noexcept {
    declared_ = {.step = step, .loss_scale = loss_scale};
  }

 private:
  /// A step that has failed never ends, so a deferred failure is why a call is out of order.
  void throw_if_failed(Phase latest) const {
    phase_ > latest ? channel_.throw_if_failed() : ChannelControl::throw_unless_deferred(channel_);
  }

  [[nodiscard, gnu::cold]] std::string out_of_order(const char* call) const {
    if (phase_ == Phase::updating) return cat(call, " was called from an optimizer's update.");
    return phase_ == Phase::finishing
               ? cat(call, " was called between start_finish and wait.")
               : cat(call, " was called in the middle of a step. Call finish first.");
  }

  // An uncleared gradient stays where it is and is reduced again. That is right for a mean, since
  // all ranks hold the same one, and for nothing else.
  void require_can_carry(double loss_scale) const {
    if (!local_.any_carried()) return;
    const char* obstacle = nullptr;
    if (reduction_ == Reduction::sum) obstacle = "a sum";
    if (model_.sharded()) obstacle = "sharding";
    if (loss_scale != 1) obstacle = "a loss scale";
    if (obstacle == nullptr) return;
    ParamId id = 0;
    while (local_[id].content != LocalGradients::Content::carried) ++id;
    misuse(id, "still has the last step's gradient, which cannot carry over with ", obstacle,
           ". Call clear first",
           local_[id].stable() ? ", or assume_cleared if you zeroed it yourself." : ".");
  }

  Channel& channel_;
  const Model& model_;
  const Plan& plan_;
  const LocalGradients& local_;
  Reduction reduction_;
  std::mutex mutex_;
  Phase phase_ = Phase::idle;
  bool spoiled_ = false;
  Declaration declared_;
  StepReport report_;
  StepReport last_report_;
};

}  // namespace gradsync::detail
