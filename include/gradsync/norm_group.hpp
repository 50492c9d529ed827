#pragma once

#include <concepts>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/channel.hpp"
#include "gradsync/detail/comm/stream_order.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {

class SparseReducer;
namespace detail {
class NormHolder;
}  // namespace detail

/// Gives several reducers, such as one for dense layers, one for sparse embeddings and one for each
/// group of experts, one norm and one verdict on whether the step is finite.
class NormGroup {
 public:
  /// A pointer to a dense or a sparse reducer, which converts to this.
  class Member {
   public:
    Member(ReducerBase* reducer) noexcept;
    template <std::same_as<SparseReducer> Sparse>  // so that this header needs no sparse.hpp
    Member(Sparse* reducer) noexcept : holder_(reducer ? &reducer->norm_holder() : nullptr) {}

   private:
    friend class NormGroup;
    detail::NormHolder* holder_;
  };

  /// Collective. `backend` spans all ranks of all the reducers, on their device.
  explicit NormGroup(backend::Any backend, WaitOptions wait = {});

  /// Collective, once a step, after this rank's `reducers` have finished. From then on their
  /// `norm`, `clip` and error feedback go by the norm over all of them, in which each gradient
  /// counts once. If one of them was abandoned, that norm is not finite. It does not wait for the
  /// device.
  void share(std::span<const Member> reducers, Stream stream = {});
  void share(std::span<ReducerBase* const> reducers, Stream stream = {});

  void share(std::initializer_list<Member> reducers, Stream stream = {}) {
    share(std::span(reducers.begin(), reducers.size()), stream);
  }

 private:
  backend::Channel channel_;
  detail::StreamOrder streams_;
  Buffer total_;
  std::vector<Member> members_;
};

}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/norm_group-inl.hpp"
#endif
