#pragma once

// The CUDA runtime in gradsync's terms: its element types, its errors and its handles.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <memory>
#include <type_traits>

#include "gradsync/core/errors.hpp"
#include "gradsync/core/view.hpp"
#include "gradsync/detail/util/text.hpp"

namespace gradsync {

template <>
struct DTypeOf<__half> : std::integral_constant<DType, DType::f16> {};
template <>
struct DTypeOf<__nv_bfloat16> : std::integral_constant<DType, DType::bf16> {};

namespace detail::gpu {

/// Throws `ResourceError` if memory ran out, and `BackendError` for any other failure.
inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // or the caller's next check would report it again
  const std::string message = cat(call, " failed: ", cudaGetErrorString(status), ".");
  if (status == cudaErrorMemoryAllocation) throw ResourceError(message);
  throw BackendError(message);
}

inline cudaStream_t native(Stream stream) noexcept { return stream.as<cudaStream_t>(); }

inline bool is_default(Stream stream) noexcept {
  return stream == Stream() || native(stream) == cudaStreamLegacy;
}

/// Makes a device current for a scope. Hooks run on threads whose current device may be any.
class OnDevice {
 public:
  explicit OnDevice(int device) noexcept {
    int current = device;
    // A failure here comes up again in the call that is guarded.
    if (cudaGetDevice(&current) == cudaSuccess && current != device &&
        cudaSetDevice(device) == cudaSuccess) {
      previous_ = current;
    }
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ >= 0) (void)cudaSetDevice(previous_);
  }

 private:
  int previous_ = -1;
};

/// Lets this thread query events and allocate while some graph is being captured, which would
/// otherwise spoil that capture. A wait for the whole device spoils it all the same.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() noexcept { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { (void)cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Destroy {
  void operator()(cudaEvent_t event) const noexcept { (void)cudaEventDestroy(event); }
  void operator()(cudaStream_t stream) const noexcept { (void)cudaStreamDestroy(stream); }
  void operator()(cudaGraph_t graph) const noexcept { (void)cudaGraphDestroy(graph); }
  void operator()(cudaGraphExec_t graph) const noexcept { (void)cudaGraphExecDestroy(graph); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

inline Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
  return Owned<cudaEvent_t>(event);
}

/// A stream whose kernels overtake backward's, and that the default stream does not wait for.
inline Owned<cudaStream_t> make_urgent_stream() {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "cudaStreamCreate");
  return Owned<cudaStream_t>(stream);
}

inline bool has_happened(cudaEvent_t event) {
  const cudaError_t status = cudaEventQuery(event);
  if (status == cudaErrorNotReady) {
    if (cudaPeekAtLastError() == cudaErrorNotReady) (void)cudaGetLastError();
    return false;
  }
  check(status, "work on the GPU");
  return true;
}

inline bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(native(stream), &capture);
  if (status == cudaErrorStreamCaptureImplicit) {  // the default stream, which is never captured
    (void)cudaGetLastError();
    return false;
  }
  check(status, "cudaStreamIsCapturing");
  return capture != cudaStreamCaptureStatusNone;
}

}  // namespace detail::gpu
}  // namespace gradsync
