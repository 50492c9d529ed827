#pragma once

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/core/device.hpp"
#include "gradsync/device/cuda/async_memory.hpp"
#include "gradsync/device/cuda/capture.cuh"
#include "gradsync/device/cuda/holds.hpp"
#include "gradsync/device/cuda/master_weights.cuh"
#include "gradsync/device/cuda/measure.cuh"
#include "gradsync/device/cuda/row_sums.cuh"
#include "gradsync/device/cuda/transfer.cuh"
#include "gradsync/device/cuda/wire.cuh"

namespace gradsync {

/// Returns device memory of at least that many bytes, aligned to 64, or throws. gradsync waits for
/// the device after it takes memory and before it drops it, so a caching allocator is safe.
using CudaAllocator = std::function<Buffer(std::size_t bytes)>;

/// The same for memory that work queued on `stream` from now on may use, as a caching allocator
/// gives it. gradsync waits for nothing, and drops the memory once its work there has run.
using CudaStreamAllocator = std::function<Buffer(std::size_t bytes, Stream stream)>;

namespace detail::gpu {
class Connection;
}
class StepGraph;

/// One GPU's memory and kernels. Each call makes the GPU current, and restores what was before.
class CudaDevice final : public Device,
                         public detail::MasterWeightKernels,
                         private detail::BlockKernels {
 public:
  using Device::transfer;

  /// With no `index`, the calling thread's current device. With no `allocator`, `cudaMalloc`.
  /// `allocate_async` uses `stream_allocator`, or else `allocator`, or else `cudaMallocAsync`. With
  /// `allocator`, or on a GPU that has no memory pools, it waits as `allocate` does.
  /// Throws `UsageError` for a device that does not exist, and `BackendError` if CUDA fails.
  explicit CudaDevice(std::optional<int> index = {}, CudaAllocator allocator = {},
                      CudaStreamAllocator stream_allocator = {})
      : index_(existing(index)),
        allocator_(std::move(allocator)),
        stream_allocator_(std::move(stream_allocator)),
        capture_(index_) {
    using namespace detail::gpu;
    const OnDevice on(index_);
    preload<TransferBody<DefaultTiling, small_table>, TransferBody<DefaultTiling, large_table>,
            MeasureBody, SumRowsBody, QuantizeBody, DequantizeBody, ToHalvesBody, FromHalvesBody,
            RefreshBody, SignalBody>();
    ordering_ = make_event();
    measured_ = make_event();
    holds_.emplace();
    if (!allocator_ && !stream_allocator_) pool_.emplace(index_);
    measuring_.emplace();
    scratch_ = allocate(measuring_->bytes());
    measuring_->preload_fold(scratch_.get());
  }

  ~CudaDevice() override {
    const detail::gpu::OnDevice on(index_);
    holds_->wait();
  }

  [[nodiscard]] int index() const noexcept { return index_; }
  [[nodiscard]] Memory memory() const noexcept override { return Memory::cuda; }

  Buffer allocate(std::size_t bytes) override {
    using namespace detail::gpu;
    refuse_in_capture("allocate memory. Run the same step once before capturing it");
    const OnDevice on(index_);
    const RelaxedCaptureMode relaxed;
    bytes = std::max<std::size_t>(bytes, 1);
    if (allocator_) {
      Buffer memory = callers_memory(allocator_, bytes);
      // Its last user may still be at work on it, on a stream that we do not know.
      check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
      return adopt(std::move(memory));
    }
    void* data = nullptr;
    check(cudaMalloc(&data, bytes),
          detail::cat("allocating ", bytes, " bytes on GPU ", index_).c_str());
    return adopt({data, [](void* block) { (void)cudaFree(block); }});
  }

  Buffer allocate_async(std::size_t bytes, Stream stream) override {
    refuse_in_capture("allocate memory. Run the same step once before capturing it");
    const detail::gpu::OnDevice on(index_);
    bytes = std::max<std::size_t>(bytes, 1);
    holds_->release_finished();  // so that their memory can serve this request
    if (stream_allocator_) {
      const detail::gpu::RelaxedCaptureMode relaxed;
      return callers_memory(stream_allocator_, bytes, stream);
    }
    Buffer memory = pool_ ? pool_->allocate(bytes, stream) : nullptr;
    return memory ? memory : allocate(bytes);
  }

  void transfer(std::span<const Transfer> transfers, Stream stream, Gate gate) override {
    if (transfers.empty()) return;
    const Queuing queuing(*this, stream);
    detail::gpu::launch_transfers(transfers, gate, stream);
  }

  void sum_rows(View to, ConstView rows, double scale, Stream stream) override {
    if (to.count == 0) return;
    const Queuing queuing(*this, stream);
    detail::gpu::launch_sum_rows(to, rows, scale, stream);
  }

  void measure(std::span<const View> views, double scale, double* squared_norm,
               Stream stream) override {
    using namespace detail::gpu;
    const Queuing queuing(*this, stream);
    // The last call may still be using the scratch, on another stream.
    if (scratch_used_in_ == capture_.epoch()) {
      check(cudaStreamWaitEvent(native(stream), measured_.get(), 0), "cudaStreamWaitEvent");
    }
    measuring_->measure(scratch_.get(), views, scale, squared_norm, stream);
    mark_scratch(stream);
  }

  void quantize(View blocks, View values, Stream stream) override {
    quantize_with(blocks, values, {}, stream);
  }

  void dequantize(View values, ConstView blocks, Stream stream) override {
    if (values.count < QuantizedBlock::size) return;
    const Queuing queuing(*this, stream);
    detail::gpu::launch_dequantize(values, blocks, stream);
  }

  void order(Stream first, Stream then) override {
    using namespace detail::gpu;
    if (first == then) return;
    const OnDevice on(index_);
    if (is_default(then)) refuse_in_capture("use the default stream. Pass the captured one");
    // A graph cannot wait for outside work, and what preceded the capture has run.
    if ((capture_.active() || is_capturing(then)) && !is_capturing(first)) return;
    // One event is enough: a wait takes the record that was last when it was queued.
    check(cudaEventRecord(ordering_.get(), native(first)), "cudaEventRecord");
    check(cudaStreamWaitEvent(native(then), ordering_.get(), 0), "cudaStreamWaitEvent");
  }

  void hold(std::span<Owner> owners, Stream stream) override {
    if (owners.empty()) return;
    if (capture_.active()) return capture_.keep(owners);
    const detail::gpu::OnDevice on(index_);
    holds_->add(owners, stream);
  }

  void read(void* host, ConstView from, Stream stream) override {
    copy_and_wait(host, from.data, from.bytes(), cudaMemcpyDeviceToHost, stream);
  }

  void write(View to, const void* host, Stream stream) override {
    copy_and_wait(to.data, host, to.bytes(), cudaMemcpyHostToDevice, stream);
  }

  void begin_range(const char* name) noexcept override { (void)nvtxRangePushA(name); }
  void end_range() noexcept override { (void)nvtxRangePop(); }

  std::unique_ptr<RowSums> make_row_sums(Stream stream) override {
    return std::make_unique<detail::gpu::CudaRowSums>(*this, index_, stream);
  }

  GraphCapture* graph_capture() noexcept override { return &capture_; }
  detail::BlockKernels* block_kernels() noexcept override { return this; }

 private:
  friend class detail::gpu::Connection;
  friend class StepGraph;

  /// The scope of a call that queues work.
  struct Queuing : detail::gpu::OnDevice {
    Queuing(const CudaDevice& device, Stream stream) : OnDevice(device.index_) {
      if (device.capture_.active() && !detail::gpu::is_capturing(stream)) {
        device.refuse_in_capture("use a stream that is outside the capture");
      }
    }
  };

  void quantize_with(View blocks, View values, detail::Feedback feedback, Stream stream) override {
    const Queuing queuing(*this, stream);
    detail::gpu::launch_quantize(blocks, values, feedback, stream);
  }

  void to_halves(View blocks, ConstView values, Stream stream) override {
    const Queuing queuing(*this, stream);
    detail::gpu::launch_to_halves(blocks, values, stream);
  }

  void from_halves(View values, ConstView blocks, double scale, Stream stream) override {
    if (values.count < detail::HalfBlock::size) return;
    const Queuing queuing(*this, stream);
    detail::gpu::launch_from_halves(values, blocks, scale, stream);
  }

  void refresh_masters(std::span<const Transfer> pairs, Stream stream) override {
    const Queuing queuing(*this, stream);
    detail::gpu::launch_refresh(pairs, stream);
  }

  static int existing(std::optional<int> index) {
    int count = 0;
    detail::gpu::check(cudaGetDeviceCount(&count), "looking for a GPU");
    int chosen = index.value_or(0);
    if (!index) detail::gpu::check(cudaGetDevice(&chosen), "cudaGetDevice");
    if (chosen < 0 || chosen >= count) {
      throw UsageError(detail::cat("there is no GPU ", chosen, ": this process sees ", count,
                                   ". Check CUDA_VISIBLE_DEVICES and the ranks on each host."));
    }
    return chosen;
  }

  template <class Allocator, class... Rest>
  static Buffer callers_memory(const Allocator& allocator, std::size_t bytes, Rest... rest) {
    Buffer memory;
    try {
      memory = allocator(bytes, rest...);
    } catch (const std::exception& error) {
      throw ResourceError(
          detail::cat("the allocator failed for ", bytes, " bytes: ", error.what()));
    }
    if (!memory || !detail::gpu::is_aligned(memory.get(), 64)) {
      throw ResourceError(
          detail::cat("the allocator returned no memory aligned to 64 for ", bytes, " bytes."));
    }
    return memory;
  }

  /// Memory that is given back only when no queued work can touch it.
  [[nodiscard]] Buffer adopt(Buffer memory) const {
    void* data = memory.get();
    return {data, [index = index_, memory = std::move(memory)](void* /*data*/) mutable {
              const detail::gpu::OnDevice on(index);
              const detail::gpu::RelaxedCaptureMode relaxed;
              (void)cudaDeviceSynchronize();
              memory.reset();
            }};
  }

  void copy_and_wait(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                     Stream stream) {
    using namespace detail::gpu;
    if (bytes == 0) return;
    refuse_in_capture("wait for the GPU. Use squared_norm and clip, which keep values there");
    const OnDevice on(index_);
    check(cudaMemcpyAsync(to, from, bytes, kind, native(stream)), "cudaMemcpyAsync");
    check(cudaStreamSynchronize(native(stream)), "work on the GPU");
  }

  void mark_scratch(Stream stream) {
    detail::gpu::check(cudaEventRecord(measured_.get(), detail::gpu::native(stream)),
                       "cudaEventRecord");
    scratch_used_in_ = capture_.epoch();
  }

  void release_finished() {
    if (!capture_.active()) holds_->release_finished();
  }

  void refuse_in_capture(const char* what) const {
    if (capture_.active())
      throw UsageError(detail::cat("a step that is being captured cannot ", what, "."));
  }

  int index_;
  CudaAllocator allocator_;
  CudaStreamAllocator stream_allocator_;
  detail::gpu::Capture capture_;
  std::optional<detail::gpu::AsyncMemory> pool_;
  std::optional<unsigned> scratch_used_in_;  ///< An epoch of `capture_`.
  detail::gpu::Owned<cudaEvent_t> ordering_;
  detail::gpu::Owned<cudaEvent_t> measured_;
  std::optional<detail::gpu::Holds> holds_;
  std::optional<detail::gpu::MeasureScratch> measuring_;
  Buffer scratch_;
};

}  // namespace gradsync
