#pragma once

#include <algorithm>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "gradsync/adapter_access.hpp"
#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/device/cuda/device.cuh"

namespace gradsync {

/// One step of a reducer on a GPU, and whatever the caller queues with it, as a CUDA graph.
///
/// While it exists the plan is pinned, and ordinary steps must use the same parameters and ranks as
/// the captured one. It keeps the reducer's memory and the owners of captured gradients alive.
class StepGraph {
 public:
  /// Collective: clears the gradients, waits for the device, and captures what `step()` queues on
  /// `stream`, without running it. `step` must finish one step, with the same parameters as the one
  /// before it and with nothing late. If it departs from that or throws on any rank, every rank
  /// throws, and the reducer can go on without the graph. The capture counts as a step.
  StepGraph(ReducerBase& reducer, Stream stream, const std::function<void()>& step)
      : core_(detail::Access::core(reducer)),
        device_(dynamic_cast<CudaDevice*>(&core_->channel().device())) {
    if (device_ == nullptr) throw UsageError("a StepGraph needs a reducer on a GPU.");
    const detail::gpu::OnDevice on(device_->index());
    reducer.synchronize();
    detail::run_or_throw_on_all(core_->channel(), [&] {
      if (detail::gpu::is_default(stream))
        throw UsageError("the default stream cannot be captured.");
      pin_ = AdapterAccess(reducer).pin();
    });
    reducer.clear(stream);
    (void)core_->capture().settle(stream);
    reducer.synchronize();
    detail::gpu::check(cudaStreamSynchronize(detail::gpu::native(stream)), "work on the GPU");

    const std::exception_ptr error = capture(stream, step);
    reducer.clear(stream);  // nothing has run
    detail::run_or_throw_on_all(core_->channel(), [&] {
      if (error) std::rethrow_exception(error);
    });
  }

  StepGraph(const StepGraph&) = delete;
  StepGraph& operator=(const StepGraph&) = delete;

  /// If it keeps owners, it waits for the replays that are queued, within the deadline.
  ~StepGraph() {
    if (owners_.empty()) return;
    const detail::gpu::OnDevice on(device_->index());
    (void)cudaStreamSynchronize(detail::gpu::native(core_->channel().stream()));
  }

  /// Collective: queues the graph on `stream` as the next step, under the deadline. Gradients are
  /// overwritten, and stable places added to, just as they were in the capture.
  const StepReport& replay(Stream stream) {
    const detail::gpu::OnDevice on(device_->index());
    return core_->capture().replay(host_state_, stream, [&] {
      detail::gpu::check(cudaGraphLaunch(graph_.get(), detail::gpu::native(stream)),
                         "cudaGraphLaunch");
    });
  }

 private:
  [[nodiscard]] const StepReport& report() const noexcept { return core_->state().last_report(); }

  /// Returns this rank's own error, and not one that another rank's has led to.
  std::exception_ptr capture(Stream stream, const std::function<void()>& step) {
    using namespace detail::gpu;
    const std::uint64_t number = report().step + 1;
    std::exception_ptr error;
    try {
      check(cudaStreamBeginCapture(native(stream), cudaStreamCaptureModeThreadLocal),
            "cudaStreamBeginCapture");
    } catch (...) {
      core_->channel().fail(std::current_exception());  // the peers are about to wait for a record
      throw;
    }
    device_->capture_.begin();
    try {
      step();
      if (report().step != number) throw UsageError("a StepGraph must finish one step.");
      host_state_ = core_->capture().settle(stream);
    } catch (...) {
      error = std::current_exception();
      give_up(stream, number);
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(native(stream), &captured);
    const Owned<cudaGraph_t> graph(captured);
    owners_ = device_->capture_.end();
    if (error) {
      (void)cudaGetLastError();
      const std::vector<int>& abandoned_by = report().abandoned_by;
      const bool led_to =
          report().step == number && !abandoned_by.empty() &&
          std::count(abandoned_by.begin(), abandoned_by.end(), core_->channel().rank()) == 0;
      return led_to ? nullptr : error;
    }
    try {
      check(ended, "capturing a step");
      cudaGraphExec_t executable = nullptr;
      // Without the flag, collectives would lose their priority over backward.
      check(cudaGraphInstantiate(&executable, graph.get(), cudaGraphInstantiateFlagUseNodePriority),
            "cudaGraphInstantiate");
      graph_.reset(executable);
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  /// Ends the step, since the peers wait for its record, and takes the gradients back to `stream`.
  void give_up(Stream stream, std::uint64_t number) noexcept {
    const auto attempt = [](const auto& call) {
      try {
        call();
      } catch (...) {  // the first error is the one to report
      }
    };
    if (report().step < number) {
      attempt([&] { core_->control().start_finish(stream, detail::Ending::abandon); });
      attempt([&] { core_->control().wait(stream); });
    }
    attempt([&] { (void)core_->capture().settle(stream); });
  }

  std::shared_ptr<detail::ReducerCore>
      core_;  // outlives the graph, since NCCL cannot close before it
  CudaDevice* device_;
  Owner pin_;
  std::vector<Owner> owners_;
  detail::StepCapture::HostState host_state_;
  detail::gpu::Owned<cudaGraphExec_t> graph_;
};

}  // namespace gradsync
