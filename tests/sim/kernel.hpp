#pragma once

// What code that is compiled against the simulated headers calls.

#include <driver_types.h>

#include <cstddef>
#include <functional>

namespace sim {

/// Loads a kernel on the current device. The first time, that counts as a wait of the host.
void load(const void* entry);

/// Queues a kernel.
cudaError_t launch(cudaStream_t stream, std::function<void()> kernel);

/// Within queued work: checks and notes an access to device memory, and returns where those bytes
/// are kept. Device addresses point nowhere, so any other access to them crashes.
void* touch(const void* address, std::size_t bytes, std::size_t alignment, bool write);

/// Marks the simulator's own work, so that a test can leave it out when it counts allocations.
struct Inside {
  static inline thread_local int depth = 0;
  Inside() noexcept { ++depth; }
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside() { --depth; }
};

}  // namespace sim
