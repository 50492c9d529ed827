#pragma once

#include <utility>
#include <vector>

#include "gradsync/detail/comm/gradient_norm.hpp"
#include "gradsync/detail/reducer/local_gradients.hpp"
#include "gradsync/detail/reducer/schedule.hpp"

namespace gradsync::detail {

/// The end of a step on the device: the last scale, the norm, and accepting residuals.
class Finalizer {
 public:
  Finalizer(const Model& model, Channel& channel, Schedule& schedule, const LocalGradients& local)
      : model_(model),
        channel_(channel),
        schedule_(schedule),
        local_(local),
        norm_(channel, model.sharded(), [this](std::vector<View>& views) { list(views); }) {}
  Finalizer(const Finalizer&) = delete;
  Finalizer& operator=(const Finalizer&) = delete;

  /// Multiplies a step's gradients by `factor`. With `measure`, the same pass yields the norm.
  /// `used` has the parameters whose residuals wait for the verdict.
  void finish(double factor, bool measure, Bits used) {
    norm_.finish(factor, measure || schedule_.residuals());
    if (!schedule_.residuals()) return;
    undecided_.reserve(model_.size());
    used.list(undecided_);
    wire_undecided_ = true;
  }

  /// Ends a step that left no gradients.
  void drop(Outcome outcome) noexcept { norm_.drop(outcome); }

  /// Accepts the last step's residuals if its norm is finite. It is put off until they are needed,
  /// since a group of reducers may still change the verdict.
  void settle_residuals() {
    if (!std::exchange(wire_undecided_, false)) return;
    schedule_.wire().accept(channel_.device(), channel_.stream(), norm_.if_finite());
    transfers_.clear();
    for (const ParamId id : undecided_) {
      if (model_.count(id) == 0) continue;
      transfers_.push_back({schedule_.residuals()->view(id), schedule_.next_residuals().view(id)});
    }
    undecided_.clear();
    if (!transfers_.empty())
      channel_.device().transfer(transfers_, channel_.stream(), norm_.if_finite());
  }

  [[nodiscard]] GradientNorm& norm() noexcept { return norm_; }

  /// The part of a parameter's gradient that this rank gets.
  [[nodiscard]] View own_part(ParamId id) const noexcept {
    const Shard shard = model_.shard_of(id, channel_.rank());
    return schedule_.gradients().view({id, shard.offset, shard.count});
  }

 private:
  void list(std::vector<View>& views) const {
    views.reserve(model_.size());
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (local_[id].filled() && own_part(id).count > 0) views.push_back(own_part(id));
    }
  }

  const Model& model_;
  Channel& channel_;
  Schedule& schedule_;
  const LocalGradients& local_;
  GradientNorm norm_;
  bool wire_undecided_ = false;
  std::vector<Transfer> transfers_;
  std::vector<ParamId> undecided_;  ///< Whose residuals wait for `settle_residuals`.
};

}  // namespace gradsync::detail
