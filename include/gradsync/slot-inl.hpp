#pragma once

// The bodies of slot.hpp, which has the contracts.

#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/slot.hpp"

namespace gradsync {

GRADSYNC_INLINE Slot::Slot(const std::shared_ptr<detail::ReducerCore>& core, ParamId id,
                           Stream stream)
    : core_(core), lease_(core->contributions().open_slot(id, stream)) {}

GRADSYNC_INLINE Slot::~Slot() {
  if (const auto core = core_.lock(); core && !committed_) {
    core->contributions().drop_slot(lease_, std::uncaught_exceptions() > exceptions_);
  }
}

GRADSYNC_INLINE void Slot::commit() {
  const auto core = core_.lock();
  if (!core) throw UsageError(detail::cat("parameter ", lease_.id, " has a slot but no reducer."));
  core->contributions().commit_slot(lease_, committed_);
  committed_ = true;
}

}  // namespace gradsync
