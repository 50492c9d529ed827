#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/core/graph_capture.hpp"
#include "gradsync/device/cuda/launch.cuh"
#include "gradsync/device/cuda/replay_signals.hpp"

namespace gradsync::detail::gpu {

/// Marks the beginning or the end of our work in a replay.
struct SignalBody {
  static constexpr unsigned threads = 1;
  ReplaySignals::Cells* cells;
  bool begins;

  __device__ void operator()(unsigned /*block*/, unsigned /*thread*/) const {
    if (cells->refused != 0) __trap();
    if (!begins) cells->ended = cells->ended + 1;
    cells->running = begins ? 1 : 0;
  }
};

/// Whether a device's work is being captured, by a `StepGraph` or by a framework.
class Capture final : public GraphCapture {
 public:
  explicit Capture(int device) : device_(device) {}

  [[nodiscard]] bool active() const noexcept { return active_; }
  [[nodiscard]] ReplaySignals& signals() noexcept { return signals_; }

  /// All work that is not captured must have run.
  void begin() noexcept {
    active_ = true;
    ++changes_;
  }

  /// Returns the owners of all that the graph reads.
  std::vector<Owner> end() noexcept {
    active_ = false;
    ++changes_;
    return std::exchange(owners_, {});
  }

  /// It changes at both borders of a capture, which no event can cross.
  [[nodiscard]] unsigned epoch() const noexcept { return changes_; }

  void keep(std::span<Owner> owners) {
    for (Owner& owner : owners) owners_.push_back(std::move(owner));
  }

  [[nodiscard]] bool is_capturing(Stream stream) const override {
    const OnDevice on(device_);
    return gpu::is_capturing(stream);
  }

  std::weak_ptr<const void> enter(Stream stream) override {
    const OnDevice on(device_);
    std::weak_ptr<const void> life = life_of_graph(stream);
    signal(true, stream);
    begin();
    return life;
  }

  std::vector<Owner> leave(Stream stream) override {
    const OnDevice on(device_);
    std::vector<Owner> owners = end();
    if (gpu::is_capturing(stream)) signal(false, stream);
    return owners;
  }

 private:
  void signal(bool begins, Stream stream) {
    SignalBody body{signals_.on_device(), begins};
    launch(body, 1, stream);
  }

  static std::weak_ptr<const void> life_of_graph(Stream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(native(stream), &status, nullptr, &graph),
          "cudaStreamGetCaptureInfo");
    auto life = std::make_unique<Owner>(std::make_shared<char>());
    std::weak_ptr<const void> result = *life;
    cudaUserObject_t object = nullptr;
    check(cudaUserObjectCreate(
              &object, life.get(), [](void* owner) { delete static_cast<Owner*>(owner); }, 1,
              cudaUserObjectNoDestructorSync),
          "cudaUserObjectCreate");
    (void)life.release();  // NOLINT(bugprone-unused-return-value): the object has it now
    check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove),
          "cudaGraphRetainUserObject");
    return result;
  }

  int device_;
  bool active_ = false;
  unsigned changes_ = 0;
  std::vector<Owner> owners_;
  ReplaySignals signals_;
};

}  // namespace gradsync::detail::gpu
