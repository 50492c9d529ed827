#pragma once

#include <initializer_list>
#include <span>
#include <utility>

#include "gradsync/reducer.hpp"

namespace gradsync {

/// Gives several reducers, such as one for dense layers and one for each group of experts, one norm
/// and one verdict on whether the step is finite.
class NormGroup {
 public:
  /// Collective. `backend` spans all ranks of all the reducers, on their device.
  explicit NormGroup(backend::Any backend, WaitOptions wait = {})
      : channel_(std::move(backend), std::move(wait)),
        streams_(channel_.device(), channel_.stream()),
        total_(detail::allocate_together(channel_, sizeof(double))) {}

  /// Collective, once a step, after this rank's `reducers` have finished. From then on their
  /// `norm`, `clip` and error feedback go by the norm over all of them, in which each gradient
  /// counts once. If one of them was abandoned, that norm is not finite. It does not wait for the
  /// device.
  void share(std::span<ReducerBase* const> reducers, Stream stream = {}) {
    Device& device = channel_.device();
    for (ReducerBase* reducer : reducers) {
      if (reducer == nullptr) throw UsageError("NormGroup::share was given a null reducer.");
      detail::Step& step = detail::Access::step(*reducer);
      if (step.channel().device().memory() != device.memory()) {
        throw UsageError("a NormGroup and its reducers must work on the same kind of memory.");
      }
      (void)step.squared_norm(stream);
      if (step.finalizer().shared()) throw UsageError("this step's norm has been shared already.");
    }
    const View total(total_.get(), 1, DType::f64, device.memory());
    streams_.move_home(stream);
    device.transfer(zeroing(total), stream);
    for (ReducerBase* reducer : reducers) {
      // Every rank of a reducer holds the same value, so each gives its share of it.
      device.transfer({total, reducer->squared_norm(stream), 1.0 / reducer->size(), true}, stream);
    }
    streams_.move_home(channel_.stream());
    channel_.begin({"the shared norm"});
    channel_.all_reduce({&total, 1}, 1);
    streams_.move_home(stream);
    for (ReducerBase* reducer : reducers) {
      detail::Step& step = detail::Access::step(*reducer);
      device.transfer({step.squared_norm(stream), total}, stream);
      step.finalizer().mark_shared();
    }
  }

  void share(std::initializer_list<ReducerBase*> reducers, Stream stream = {}) {
    share(std::span(reducers.begin(), reducers.size()), stream);
  }

 private:
  detail::Channel channel_;
  detail::StreamOrder streams_;
  Buffer total_;
};

}  // namespace gradsync
