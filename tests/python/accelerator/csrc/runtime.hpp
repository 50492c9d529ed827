#pragma once

// What the PyTorch device needs of the simulator beyond CUDA's API. It names nothing of PyTorch or
// of the simulator's insides, so a change to one side does not rebuild the other.

#include <driver_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace sim::accelerator {

/// A stream's id for c10. Each device's default stream has the id 0 and the null handle.
std::int64_t id_of(cudaStream_t stream);
cudaStream_t stream_with(std::int64_t id);

/// The next of the current device's 32 streams of that priority, as PyTorch's pool hands them out.
cudaStream_t pool_stream(bool urgent);

/// An event that is left out of `Counts::allocations`, since PyTorch makes many.
cudaEvent_t make_event();

/// Memory with the rules of a caching allocator: earlier work on `stream` may still be using it,
/// and once it is released, later work there may reuse it. Neither call makes the host wait.
void* allocate(std::size_t bytes, cudaStream_t stream);
void release(void* address);
/// Puts off the reuse until `stream` has finished what it has queued at the release.
void record_stream(const void* address, cudaStream_t stream);

/// Queues or captures a kernel. A `random` one gets a new seed from the device at each launch.
cudaError_t launch_operator(cudaStream_t stream, const char* name, bool random,
                            std::function<void(std::uint64_t seed)> kernel);

bool is_sizes_only();

/// From now on, work runs soon after it is queued even if this process never waits for it. A peer
/// may need this rank's part of a collective while this rank's host waits for that peer.
void keep_running();

}  // namespace sim::accelerator
