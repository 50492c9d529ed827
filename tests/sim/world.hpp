#pragma once

// The streams of all devices, and the scheduler that runs them. One lock guards everything.

#include <array>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "sim/memory.hpp"
#include "sim/sim.hpp"

namespace sim {

/// Queued work. It returns false while it must wait for something outside its stream.
using Work = std::function<bool()>;
/// Makes the work when it is queued, which for a graph is at each launch.
using Task = std::function<Work()>;

/// A point in a stream.
struct Mark {
  cudaStream_t stream = nullptr;
  Clock clock;
};

struct Operation {
  Actor actor;
  Work work;
  Mark awaited;
};

}  // namespace sim

struct CUgraph_st {
  /// Work, or with no task, a wait for the first `count` nodes of the stream `other`.
  struct Node {
    cudaStream_t stream;
    const char* name;
    sim::Task task;
    cudaStream_t other = nullptr;
    std::size_t count = 0;
  };
  std::vector<Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
  cudaStream_t origin = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  bool spoiled = false;
};

struct CUstream_st {
  std::size_t id = 0;
  int device = 0;
  bool destroyed = false;
  bool urgent = false;
  sim::Clock clock;  ///< After all that is queued.
  std::uint64_t done = 0;
  std::deque<sim::Operation> queue;
  cudaGraph_t capture = nullptr;
  std::set<std::size_t> after;  ///< In a capture: the nodes that precede what is queued next.
};

namespace sim {

struct World {
  World();

  cudaStream_t make_stream(int device);
  /// Resolves the default stream.
  cudaStream_t stream(cudaStream_t handle);

  /// Queues work, or captures it. All streams are non-blocking: only waits order them.
  cudaError_t enqueue(cudaStream_t stream, const char* name, Task task);
  void wait(cudaStream_t stream, const Mark& mark);

  [[nodiscard]] static bool reached(const Mark& mark);
  /// Runs as much as the schedule says after a call.
  void tick();
  /// Runs what can run towards `mark`, and says whether that reached it.
  bool push_towards(const Mark& mark);
  /// Blocks the host, and orders all later work after `mark`.
  void synchronize(const Mark& mark);
  void synchronize_device();
  /// Lets other threads in until `done()`.
  void wait_until(const std::function<bool()>& done);

  /// Spoils the captures that forbid this thread a call such as `cudaMalloc`, and says if any did.
  bool forbidden_by_capture(const char* call);

  Config config;
  Memory memory;
  std::deque<CUstream_st> streams;
  std::array<Counts, devices> counts{};
  std::array<bool, devices> paused{};
  std::array<bool, devices> failing_event{};
  std::array<std::set<const void*>, devices> loaded;
  std::set<const void*> pinned;
  std::vector<std::string> ranges;
  std::size_t handles = 0;  ///< Streams, events, graphs and communicators that are alive.
  /// What the host has waited for, and what it has waited for or seen by polling. Polling that
  /// succeeds by luck must not hide a missing wait, so only frees are ordered after it.
  Clock awaited;
  Clock seen;
  bool collects_faults = false;
  std::vector<std::string> faults;
  std::shared_ptr<void> network;

 private:
  bool run_next(cudaStream_t stream);
  bool run_any();

  std::mt19937_64 random_;
  friend std::vector<std::string> run(const Config&, const std::function<void()>&);
};

inline thread_local int current_device = 0;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

/// The world, locked for one call.
class Call {
 public:
  Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();
  World* operator->() const;
  World& operator*() const;

 private:
  Inside inside_;
};

/// The world, for code that runs within a `Call`.
World& world();

}  // namespace sim
