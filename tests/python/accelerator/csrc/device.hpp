#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cuda_runtime_api.h>

#include "runtime.hpp"

namespace sim::accelerator {

inline constexpr c10::DeviceType device_type = c10::DeviceType::PrivateUse1;

inline void check(cudaError_t status) {
  TORCH_CHECK(status == cudaSuccess, "simulated CUDA error ", static_cast<int>(status));
}

inline const c10::impl::DeviceGuardImplInterface& guard() {
  return *c10::impl::getDeviceGuardImpl(device_type);
}

/// The current stream of the current device.
inline cudaStream_t current_stream() {
  return stream_with(guard().getStream(guard().getDevice()).id());
}

}  // namespace sim::accelerator
