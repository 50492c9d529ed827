#pragma once

// What code that is compiled against the simulated headers calls.

#include <driver_types.h>

#include <cstddef>
#include <functional>
#include <string>

namespace sim {

/// Loads a kernel on the current device. The first time, that counts as a wait of the host.
void load(const void* entry);

/// Queues a kernel.
cudaError_t launch(cudaStream_t stream, std::function<void()> kernel);

/// Within queued work: checks and notes an access to device memory, and returns where those bytes
/// are kept. Device addresses point nowhere, so any other access to them crashes.
void* touch(const void* address, std::size_t bytes, std::size_t alignment, bool write);

/// Within queued work: checks and notes an access whose data is not needed.
void note(const void* address, std::size_t bytes, bool write);

/// Within queued work: whether `Config::sizes_only` is set. `touch` then returns zeros, and
/// discards what is written to them.
bool sizes_only();

/// Records a fault.
void fault(const std::string& message);

/// Marks the simulator's own work, so that a test can leave it out when it counts allocations.
struct Inside {
  static inline thread_local int depth = 0;
  Inside() noexcept { ++depth; }
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside() { --depth; }
};

}  // namespace sim
