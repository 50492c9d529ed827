#pragma once

// The bodies of norm_group.hpp, which has the contracts.

#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/norm_group.hpp"

namespace gradsync {

GRADSYNC_INLINE NormGroup::NormGroup(backend::Any backend, WaitOptions wait)
    : channel_(std::move(backend), std::move(wait)),
      streams_(channel_.device(), channel_.stream()),
      total_(detail::allocate_together(channel_, sizeof(double))) {}

GRADSYNC_INLINE void NormGroup::share(std::span<ReducerBase* const> reducers, Stream stream) {
  Device& device = channel_.device();
  const auto with_norm = [&](const ReducerBase& reducer, auto work) {
    detail::Access::core(reducer)->results().with_norm("squared_norm", stream, work);
  };
  for (ReducerBase* reducer : reducers) {
    if (reducer == nullptr) throw UsageError("NormGroup::share was given a null reducer.");
    if (detail::Access::core(*reducer)->channel().device().memory() != device.memory()) {
      throw UsageError("a NormGroup and its reducers must work on the same kind of memory.");
    }
    with_norm(*reducer, [](const detail::Finalizer& finalizer) {
      if (finalizer.shared()) throw UsageError("this step's norm has been shared already.");
    });
  }
  const View total(total_.get(), 1, DType::f64, device.memory());
  streams_.hand_to(stream);
  device.transfer(zeroing(total), stream);
  for (ReducerBase* reducer : reducers) {
    // Every rank of a reducer holds the same value, so each gives its share of it.
    device.transfer({total, reducer->squared_norm(stream), 1.0 / reducer->size(), true}, stream);
  }
  streams_.hand_to(channel_.stream());
  channel_.label({"the shared norm"});
  channel_.all_reduce({&total, 1}, 1);
  streams_.hand_to(stream);
  for (ReducerBase* reducer : reducers) {
    View own;
    with_norm(*reducer, [&](detail::Finalizer& finalizer) {
      own = finalizer.squared_norm();
      finalizer.mark_shared();
    });
    device.transfer({own, total}, stream);
  }
}

}  // namespace gradsync
