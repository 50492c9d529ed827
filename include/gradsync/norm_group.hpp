#pragma once

#include <initializer_list>
#include <span>
#include <utility>

#include "gradsync/channel.hpp"
#include "gradsync/detail/comm/stream_order.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {

/// Gives several reducers, such as one for dense layers and one for each group of experts, one norm
/// and one verdict on whether the step is finite.
class NormGroup {
 public:
  /// Collective. `backend` spans all ranks of all the reducers, on their device.
  explicit NormGroup(backend::Any backend, WaitOptions wait = {});

  /// Collective, once a step, after this rank's `reducers` have finished. From then on their
  /// `norm`, `clip` and error feedback go by the norm over all of them, in which each gradient
  /// counts once. If one of them was abandoned, that norm is not finite. It does not wait for the
  /// device.
  void share(std::span<ReducerBase* const> reducers, Stream stream = {});

  void share(std::initializer_list<ReducerBase*> reducers, Stream stream = {}) {
    share(std::span(reducers.begin(), reducers.size()), stream);
  }

 private:
  backend::Channel channel_;
  detail::StreamOrder streams_;
  Buffer total_;
};

}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/norm_group-inl.hpp"
#endif
