#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/reducer.hpp"

namespace gradsync {

/// What `restore_state` takes from the bytes that it is given.
enum class Restore : std::uint8_t {
  /// Everything, so that the run goes on as if it had not stopped. Each rank needs its own bytes.
  all,
  /// Only what is the same on every rank, from any rank's bytes and for any number of ranks.
  /// Residuals start again from zero, and wire state that is not replicated from `init_state`.
  replicated,
};

/// Between steps, and after a `NormGroup` has shared the last one: all that this rank's reducer
/// carries into the next step, but for gradients. That is the wire's residuals and state, the step
/// number, the loss scale, which parameters are frozen, and what the plan and the forecast have
/// learnt. The bytes have a version and a checksum. It is not collective, and waits for the device.
std::vector<std::byte> save_state(ReducerBase& reducer, Stream stream = {});

/// Collective, between steps: goes on from what `save_state` returned, and clears the gradients.
/// The wire and its settings must be the same, and the parameters have the same names and shapes,
/// in any order. If any rank's bytes do not fit, or the ranks' are from different steps, every rank
/// gets a `UsageError`, and nothing has changed.
void restore_state(ReducerBase& reducer, std::span<const std::byte> saved,
                   Restore what = Restore::all, Stream stream = {});

namespace detail {

/// What `Restore::replicated` takes, with `step` as the next step's number. It also works on a
/// reducer that defers its failure, and has failed. A step's wire state is in it only after
/// `AdapterAccess::queue_deferred_work`, which the caller runs for each step that counts.
std::vector<std::byte> save_replicated_state(ReducerBase& reducer, std::uint64_t step);

}  // namespace detail
}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/checkpoint-inl.hpp"
#endif
