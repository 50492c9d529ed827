#pragma once

#include <exception>
#include <memory>
#include <utility>

#include "gradsync/detail/reducer/contributions.hpp"

namespace gradsync {

/// Memory on loan for one contribution. Its bucket does not launch until it is committed or
/// dropped.
///
/// A slot that is dropped contributes nothing, so leave it unwritten unless `overwrite()` is true.
/// If an exception drops a slot that was being added to, the sum is unknown and the step ends as
/// abandoned.
class Slot {
 public:
  Slot(Slot&& other) noexcept
      : step_(std::move(other.step_)),
        lease_(std::move(other.lease_)),
        exceptions_(other.exceptions_),
        committed_(other.committed_) {}
  Slot& operator=(Slot&&) = delete;

  ~Slot() {
    if (const auto step = step_.lock(); step && !committed_) {
      step->drop(lease_, std::uncaught_exceptions() > exceptions_);
    }
  }

  /// All elements of the parameter, in the accumulation type.
  [[nodiscard]] View view() const noexcept { return lease_.view; }
  /// True if the caller must overwrite every element, false if it must add to them.
  [[nodiscard]] bool overwrite() const noexcept { return lease_.overwrite; }
  /// True if the bucket has left, so that this is a side buffer.
  [[nodiscard]] bool late() const noexcept { return lease_.late; }

  /// Says that the write is complete, or queued on the slot's stream. Throws `UsageError` if the
  /// slot was committed before, or its step or reducer is gone.
  void commit() {
    const auto step = step_.lock();
    if (!step)
      throw UsageError(detail::cat("parameter ", lease_.id, " has a slot but no reducer."));
    step->commit(lease_, committed_);
    committed_ = true;
  }

 private:
  friend class ReducerBase;

  Slot(const std::shared_ptr<detail::Step>& step, ParamId id, Stream stream)
      : step_(step), lease_(step->lease(id, stream)) {}

  std::weak_ptr<detail::Step> step_;
  detail::Lease lease_;
  int exceptions_ = std::uncaught_exceptions();
  bool committed_ = false;
};

}  // namespace gradsync
