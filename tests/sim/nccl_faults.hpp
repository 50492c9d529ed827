#pragma once

// What a test can change in the simulated NCCL, and see of it. All of it lasts for one `sim::run`.

#include <nccl.h>

#include <optional>
#include <vector>

namespace sim {

struct NcclLibrary {
  /// As NCCL_COMM_BLOCKING, which is obeyed too: it overrides every communicator's config.
  std::optional<int> comm_blocking{};
  /// Before 2.22, an abort within a group frees the communicator at once.
  int version = NCCL_VERSION_CODE;
};

/// Applies to the communicators that are made from now on.
void load_nccl(const NcclLibrary& library);

/// The device's next group waits on the host until its communicator is aborted, as one does that
/// connects to a missing peer.
void block_next_group(int device);

/// The configs of the device's live communicators, oldest first. The strings are the caller's.
std::vector<ncclConfig_t> nccl_configs(int device);

}  // namespace sim
