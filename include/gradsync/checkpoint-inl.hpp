#pragma once

// The bodies of checkpoint.hpp, which has the contracts.

#include "gradsync/checkpoint.hpp"
#include "gradsync/detail/reducer/checkpoint.hpp"
#include "gradsync/detail/util/linkage.hpp"

namespace gradsync {

GRADSYNC_INLINE std::vector<std::byte> save_state(ReducerBase& reducer, Stream stream) {
  return detail::Checkpoint(detail::Access::core(reducer)->lasting()).save(stream);
}

GRADSYNC_INLINE void restore_state(ReducerBase& reducer, std::span<const std::byte> saved,
                                   Restore what, Stream stream) {
  detail::Checkpoint(detail::Access::core(reducer)->lasting())
      .restore(saved, what == Restore::all, stream);
}

GRADSYNC_INLINE std::vector<std::byte> detail::save_replicated_state(ReducerBase& reducer,
                                                                     std::uint64_t step) {
  return Checkpoint(Access::core(reducer)->lasting()).save_replicated(step);
}

}  // namespace gradsync
