#pragma once

#include <vector>

#include "gradsync/detail/comm/gradient_norm.hpp"
#include "gradsync/detail/reducer/local_gradients.hpp"
#include "gradsync/detail/reducer/schedule.hpp"
#include "gradsync/detail/reducer/slice_squares.hpp"

namespace gradsync::detail {

/// The end of a step on the device: the last scale, the norm, and committing the wire's state.
class Finalizer {
 public:
  Finalizer(const Model& model, Channel& channel, Schedule& schedule, const LocalGradients& local,
            bool always_measures)
      : model_(model),
        channel_(channel),
        schedule_(schedule),
        local_(local),
        always_measures_(always_measures || schedule.wire_memory().any()),
        squares_(model.size(), always_measures_ && model.memory() == Memory::host),
        norm_(channel, model.sharded(), [this](std::vector<View>& views) { list(views); }) {}
  Finalizer(const Finalizer&) = delete;
  Finalizer& operator=(const Finalizer&) = delete;

  /// Multiplies a step's gradients by `factor`. With `measure`, the same pass yields the norm.
  /// `used` has the parameters whose residuals and state wait for the verdict.
  void finish(double factor, bool measure, Bits used) {
    if (const auto share = factor == 1 ? squares_.share(used) : std::nullopt) {
      norm_.finish_with_share(*share);
    } else {
      norm_.finish(factor, measure || always_measures_);
    }
    schedule_.wire_memory().await_verdict(used);
  }

  /// Ends a step that left no gradients.
  void drop(Outcome outcome) noexcept {
    norm_.drop(outcome);
    schedule_.wire_memory().discard();
  }

  /// Commits the last step's residuals and state if its norm is finite. It is put off until they
  /// are needed, since a group of reducers may still change the verdict.
  void settle_wire() { schedule_.wire_memory().commit(norm_); }

  [[nodiscard]] GradientNorm& norm() noexcept { return norm_; }
  [[nodiscard]] SliceSquares& squares() noexcept { return squares_; }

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
  bool always_measures_;
  SliceSquares squares_;
  GradientNorm norm_;
};

}  // namespace gradsync::detail
