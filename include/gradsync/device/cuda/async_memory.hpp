#pragma once

#include <cstddef>
#include <memory>

#include "gradsync/device/cuda/runtime.hpp"

namespace gradsync::detail::gpu {

/// Memory from the device's current pool, which is taken and given back with no wait of the host.
/// Both happen on a stream that runs nothing else and that each buffer keeps alive. So a free
/// always follows its allocation, freed memory can be reused at once, and a buffer may outlive the
/// stream that it was for. The pool's settings stay the caller's.
class AsyncMemory {
 public:
  /// `device` is current, here and in `allocate`.
  explicit AsyncMemory(int device)
      : device_(device), stream_(make_urgent_stream()), allocated_(make_event()) {}

  /// Returns null if the device has no memory pools.
  Buffer allocate(std::size_t bytes, Stream stream) {
    const RelaxedCaptureMode relaxed;
    void* data = nullptr;
    const cudaError_t status = cudaMallocAsync(&data, bytes, stream_.get());
    if (status == cudaErrorNotSupported) {
      (void)cudaGetLastError();
      return {};
    }
    check(status, cat("allocating ", bytes, " bytes on GPU ", device_).c_str());
    Buffer memory(data, [device = device_, own = stream_](void* block) {
      const OnDevice on(device);
      const RelaxedCaptureMode relaxed_to_free;
      (void)cudaFreeAsync(block, own.get());
    });
    check(cudaEventRecord(allocated_.get(), stream_.get()), "cudaEventRecord");
    check(cudaStreamWaitEvent(native(stream), allocated_.get(), 0), "cudaStreamWaitEvent");
    return memory;
  }

 private:
  int device_;
  std::shared_ptr<CUstream_st> stream_;
  Owned<cudaEvent_t> allocated_;
};

}  // namespace gradsync::detail::gpu
