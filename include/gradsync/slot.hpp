#pragma once

#include <exception>
#include <memory>
#include <utility>

#include "gradsync/detail/reducer/lease.hpp"

namespace gradsync {
namespace detail {
class ReducerCore;
}  // namespace detail

/// Memory on loan for one contribution. Its bucket does not launch until it is committed or
/// dropped.
///
/// A slot that is dropped contributes nothing, so leave it unwritten unless `overwrite()` is true.
/// If an exception drops a slot that was being added to, the sum is unknown and the step ends as
/// abandoned.
class Slot {
 public:
  Slot(Slot&& other) noexcept
      : core_(std::move(other.core_)),
        lease_(std::move(other.lease_)),
        exceptions_(other.exceptions_),
        committed_(other.committed_) {}
  Slot& operator=(Slot&&) = delete;

  ~Slot();

  /// All elements of the parameter, in the accumulation type.
  [[nodiscard]] View view() const noexcept { return lease_.view; }
  /// True if the caller must overwrite every element, false if it must add to them.
  [[nodiscard]] bool overwrite() const noexcept { return lease_.overwrite; }
  /// True if the bucket has left, so that this is a side buffer.
  [[nodiscard]] bool late() const noexcept { return lease_.late; }

  /// Says that the write is complete, or queued on the slot's stream. Throws `UsageError` if the
  /// slot was committed before, or its step or reducer is gone.
  void commit();

 private:
  friend class ReducerBase;

  Slot(const std::shared_ptr<detail::ReducerCore>& core, ParamId id, Stream stream);

  std::weak_ptr<detail::ReducerCore> core_;
  detail::Lease lease_;
  int exceptions_ = std::uncaught_exceptions();
  bool committed_ = false;
};

}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/slot-inl.hpp"
#endif
