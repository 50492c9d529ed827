#pragma once

#include <cmath>
#include <cstddef>
#include <limits>
#include <utility>
#include <vector>

#include "gradsync/core/report.hpp"
#include "gradsync/detail/reducer/local_gradients.hpp"
#include "gradsync/detail/reducer/schedule.hpp"
#include "gradsync/device/element.hpp"

namespace gradsync::detail {

/// The passes over reduced gradients: the last scale, the norm, clipping, and accepting residuals.
/// All run on the communication stream, and none makes the host wait for the device but `norm`.
class Finalizer {
 public:
  Finalizer(const Model& model, Channel& channel, Schedule& schedule, const LocalGradients& local)
      : model_(model), channel_(channel), schedule_(schedule), local_(local) {
    run_or_throw_on_all(channel,
                        [&] { squared_norm_ = channel.device().allocate(sizeof(double)); });
  }

  /// Multiplies a step's gradients by `factor`. With `measure`, the same pass yields the norm.
  /// `used` has the parameters whose residuals wait for the verdict.
  void finish(double factor, bool measure, Bits used) {
    begin_result(State::unmeasured);
    if (measure || schedule_.residuals()) {
      measure_scaled(factor);
    } else if (factor != 1) {
      scale(factor, {});
    }
    if (!schedule_.residuals()) return;
    undecided_.reserve(model_.size());
    used.list(undecided_);
    wire_undecided_ = true;
  }

  /// Ends a step that left no gradients.
  void drop(Outcome outcome) noexcept {
    const bool failed = outcome == Outcome::abandoned || outcome == Outcome::rejected;
    begin_result(failed ? State::void_step : State::empty_step);
  }

  /// Whether a step has ended, and no gradient was cleared since.
  [[nodiscard]] bool has_result() const noexcept { return has_result_; }
  void forget_result() noexcept { has_result_ = false; }

  /// Accepts the last step's residuals if its norm is finite. It is put off until they are needed,
  /// since a group of reducers may still change the verdict.
  void settle_residuals() {
    if (!std::exchange(wire_undecided_, false)) return;
    schedule_.wire().accept(channel_.device(), channel_.stream(), {norm_address()});
    transfers_.clear();
    for (const ParamId id : undecided_) {
      if (model_.count(id) == 0) continue;
      transfers_.push_back({schedule_.residuals()->view(id), schedule_.next_residuals().view(id)});
    }
    undecided_.clear();
    if (!transfers_.empty())
      channel_.device().transfer(transfers_, channel_.stream(), {norm_address()});
  }

  [[nodiscard]] bool measured() const noexcept { return state_ >= State::measured; }
  /// Whether the norm is that of a group of reducers.
  [[nodiscard]] bool shared() const noexcept { return state_ == State::shared; }
  /// For gradients that the replay of a captured step has written.
  void end_replay(bool has_result, bool measured) noexcept {
    begin_result(measured ? State::measured : State::unmeasured);
    has_result_ = has_result;
  }
  void mark_shared() noexcept { state_ = State::shared; }

  /// Collective if the model is sharded and the norm has not been measured.
  View squared_norm() {
    if (state_ == State::void_step) {
      const double nan = std::numeric_limits<double>::quiet_NaN();
      channel_.drain();
      channel_.device().write(norm_view(), &nan, channel_.stream());
      state_ = State::measured;
    }
    // With no collective, since ranks that have joined do not ask.
    if (state_ == State::empty_step) {
      channel_.device().transfer(zeroing(norm_view()), channel_.stream());
      state_ = State::measured;
    }
    if (!measured()) measure_scaled(1);
    return norm_view();
  }

  Norm norm() {
    const View view = squared_norm();
    channel_.drain();
    double squared = 0;
    channel_.device().read(&squared, view, channel_.stream());
    return {std::sqrt(squared), is_finite(squared)};
  }

  void clip(double max_norm) {
    if (!(max_norm > 0)) throw UsageError(cat("clip needs a positive norm, not ", max_norm, "."));
    // The norm stays that of the unclipped gradients, so a second call would shrink them again.
    if (std::exchange(clipped_, true)) throw UsageError("clip was called twice after one step.");
    (void)squared_norm();
    scale(1, {norm_address(), max_norm});
  }

  /// The part of a parameter's gradient that this rank gets.
  [[nodiscard]] View own_part(ParamId id) const noexcept {
    const Shard shard = model_.shard_of(id, channel_.rank());
    return schedule_.gradients().view({id, shard.offset, shard.count});
  }

 private:
  /// What is known of the norm. A void step's is NaN, and an empty step's 0.
  enum class State : char { unmeasured, empty_step, void_step, measured, shared };

  void begin_result(State state) noexcept {
    state_ = state;
    clipped_ = false;
    has_result_ = true;
  }

  [[nodiscard]] double* norm_address() const noexcept {
    return static_cast<double*>(squared_norm_.get());
  }
  [[nodiscard]] View norm_view() const noexcept { return {norm_address(), 1, model_.memory()}; }

  void list_gradients() {
    views_.reserve(model_.size());
    views_.clear();
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (local_[id].filled() && own_part(id).count > 0) views_.push_back(own_part(id));
    }
  }

  void measure_scaled(double factor) {
    list_gradients();
    channel_.device().measure(views_, factor, norm_address(), channel_.stream());
    if (model_.sharded()) {
      const View view = norm_view();
      channel_.all_reduce({&view, 1}, 1);
    }
    state_ = State::measured;
  }

  void scale(double factor, Gate gate) {
    list_gradients();
    transfers_.clear();
    for (const View& view : views_) transfers_.push_back({view, view, factor});
    if (!transfers_.empty()) channel_.device().transfer(transfers_, channel_.stream(), gate);
  }

  const Model& model_;
  Channel& channel_;
  Schedule& schedule_;
  const LocalGradients& local_;
  Buffer squared_norm_;
  State state_ = State::unmeasured;
  bool has_result_ = false;
  bool clipped_ = false;
  bool wire_undecided_ = false;
  std::vector<View> views_;
  std::vector<Transfer> transfers_;
  std::vector<ParamId> undecided_;  ///< Whose residuals wait for `settle_residuals`.
};

}  // namespace gradsync::detail
