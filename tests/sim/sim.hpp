#pragma once

// A simulated CUDA runtime and NCCL, written against the vendors' headers. It queues work, runs it
// on the host under a chosen schedule, and reports as a fault what a GPU might get wrong in
// silence: unordered accesses, use after free, bad addresses, and ranks that disagree about a
// collective. It says nothing about speed, warps or the real NCCL.
//
// Ranks are threads, or processes if GRADSYNC_SIM_FOLDER names a folder that they share.
// GRADSYNC_SIM_DEVICES lowers the number of devices that a program is told of.

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace sim {

inline constexpr int devices = 8;

enum class Schedule : std::uint8_t {
  lazy,    ///< Work runs only when the host waits for it, or has polled it for a while.
  eager,   ///< Work runs as soon as it can.
  random,  ///< Each call runs a few operations on random streams.
};

struct Config {
  Schedule schedule = Schedule::random;
  std::uint64_t seed = 1;
  /// NCCL calls on a non-blocking communicator return `ncclInProgress`, and queue their work later.
  bool in_progress = false;
  /// Says which `cudaStreamWaitEvent` calls to ignore, by the recording and the waiting stream.
  std::function<bool(cudaStream_t first, cudaStream_t then)> drop_wait{};
  /// `cudaEventQuery` says that every event has happened.
  bool drop_queries = false;
  /// Device memory has addresses and no contents, so any amount can be allocated. Work is counted,
  /// ordered and checked as usual, but moves no data, and the host reads zeros. The step record
  /// therefore needs a host backend. A kernel that `footprint.hpp` does not describe is a fault.
  bool sizes_only = false;
};

/// What has been asked of one device.
struct Counts {
  std::size_t kernels = 0;
  std::size_t syncs = 0;          ///< Calls that make the host wait.
  std::size_t allocations = 0;    ///< Of memory, streams and events.
  std::size_t collectives = 0;    ///< NCCL groups.
  std::size_t registered = 0;     ///< Calls in those groups on registered memory.
  std::size_t urgent = 0;         ///< Operations that were queued with a high priority.
  std::size_t communicators = 0;  ///< That are alive.
  std::size_t threads = 0;        ///< That NCCL has started for groups of calls.
  std::size_t nccl_calls = 0;     ///< In all groups.
  /// Device memory that kernels, copies and NCCL's inputs and outputs cover, each byte once for
  /// each operation. These two are counted when the work runs, and all others when it is queued.
  std::size_t bytes_read = 0;
  std::size_t bytes_written = 0;
  std::size_t bytes_sent = 0;  ///< To other ranks, if NCCL uses rings. See `collectives.cpp`.
  std::size_t copies = 0;      ///< Calls of `cudaMemcpyAsync` and `cudaMemsetAsync`.
};

/// Runs `body` in a fresh world and returns its faults, leaks included. Outside `run` a fault ends
/// the process.
std::vector<std::string> run(const Config& config, const std::function<void()>& body);

Counts counts(int device);

/// The names of the NVTX ranges that have been opened and closed.
std::vector<std::string> ranges();

/// While a device is paused, none of its work runs, and freeing one of its communicators blocks.
void pause(int device, bool paused);

/// The device's next `cudaEventRecord` fails.
void fail_next_event(int device);

/// The next collective that the device runs ends in an asynchronous error. Its kernel hangs until
/// the communicator is aborted, or else ends at once and leaves rubbish.
void break_link(int device, bool hangs);

}  // namespace sim
