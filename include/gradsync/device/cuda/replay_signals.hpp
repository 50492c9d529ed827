#pragma once

#include <atomic>
#include <memory>

#include "gradsync/device/cuda/runtime.hpp"

namespace gradsync::detail::gpu {

/// Host memory through which the replays of a graph and the thread that watches them signal to each
/// other. An event cannot tell a stuck replay from a host that is always one replay ahead.
class ReplaySignals {
 public:
  /// A page of its own, since whole pages are registered.
  struct alignas(4096) Cells {
    volatile unsigned running = 0;
    volatile unsigned ended = 0;
    volatile unsigned refused = 0;
  };

  ReplaySignals() = default;
  ReplaySignals(const ReplaySignals&) = delete;
  ReplaySignals& operator=(const ReplaySignals&) = delete;

  /// No graph that signals may be left.
  ~ReplaySignals() {
    const RelaxedCaptureMode relaxed;
    if (on_device_ != nullptr) (void)cudaHostUnregister(cells_.get());
  }

  /// The address for kernels. The memory is our own, so that it stays readable while CUDA shuts
  /// down at exit.
  Cells* on_device() {
    if (on_device_ != nullptr) return on_device_;
    const RelaxedCaptureMode relaxed;
    void* address = nullptr;
    check(cudaHostRegister(cells_.get(), sizeof(Cells), cudaHostRegisterMapped),
          "cudaHostRegister");
    check(cudaHostGetDevicePointer(&address, cells_.get(), 0), "cudaHostGetDevicePointer");
    return on_device_ = static_cast<Cells*>(address);
  }

  // From any thread

  [[nodiscard]] bool running() const noexcept { return cells_->running != 0; }
  [[nodiscard]] unsigned ended() const noexcept { return cells_->ended; }

  /// From now on a replay ends in a CUDA error. An aborted collective leaves rubbish, and the graph
  /// would go on to train with that.
  void refuse() noexcept {
    cells_->refused = 1;
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

 private:
  std::unique_ptr<Cells> cells_ = std::make_unique<Cells>();
  Cells* on_device_ = nullptr;
};

}  // namespace gradsync::detail::gpu
