#pragma once

// The bodies of norm_group.hpp, which has the contracts.

#include <algorithm>
#include <functional>

#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/norm_group.hpp"

namespace gradsync {

GRADSYNC_INLINE NormGroup::NormGroup(backend::Any backend, WaitOptions wait)
    : channel_(std::move(backend), std::move(wait)),
      streams_(channel_.device(), channel_.stream()),
      total_(detail::allocate_together(channel_, sizeof(double))) {}

GRADSYNC_INLINE NormGroup::Member::Member(ReducerBase* reducer) noexcept
    : holder_(reducer ? &detail::Access::core(*reducer)->results() : nullptr) {}

GRADSYNC_INLINE void NormGroup::share(std::span<ReducerBase* const> reducers, Stream stream) {
  members_.assign(reducers.begin(), reducers.end());
  share(members_, stream);
}

GRADSYNC_INLINE void NormGroup::share(std::span<const Member> reducers, Stream stream) {
  using detail::GradientNorm;
  Device& device = channel_.device();
  const auto with_norm = [&](const Member& reducer, const auto& work) {
    reducer.holder_->with_norm("NormGroup::share", stream, std::cref(work));
  };
  for (const Member& reducer : reducers) {
    if (reducer.holder_ == nullptr) throw UsageError("NormGroup::share was given a null reducer.");
    if (std::ranges::count(reducers, reducer.holder_, &Member::holder_) > 1) {
      throw UsageError("NormGroup::share was given one reducer twice.");
    }
    with_norm(reducer, [&](const GradientNorm& norm) {
      if (norm.channel().device().memory() != device.memory()) {
        throw UsageError("a NormGroup and its reducers must work on the same kind of memory.");
      }
      if (norm.shared()) throw UsageError("this step's norm has been shared already.");
    });
  }
  const View total(total_.get(), 1, DType::f64, device.memory());
  streams_.hand_to(stream);
  device.transfer(zeroing(total), stream);
  for (const Member& reducer : reducers) {
    Transfer part{total, {}, 1, true};
    with_norm(reducer, [&](GradientNorm& norm) {
      part.from = norm.squared();
      // Every rank of a reducer holds the same value, so each gives its share of it.
      part.scale = 1.0 / norm.channel().size();
    });
    device.transfer(part, stream);
  }
  streams_.hand_to(channel_.stream());
  channel_.label({"the shared norm"});
  channel_.all_reduce({&total, 1}, 1);
  streams_.hand_to(stream);
  for (const Member& reducer : reducers) {
    View own;
    with_norm(reducer, [&](GradientNorm& norm) {
      own = norm.squared();
      norm.mark_shared();
    });
    device.transfer({own, total}, stream);
  }
}

}  // namespace gradsync
