#pragma once

#include <cstddef>

#include "gradsync/device/cuda/runtime.hpp"

namespace gradsync::detail::gpu {

/// The one entry point. A body is a value with `threads` and `operator()(block, thread)`. It has no
/// barrier and no shared memory, so its warps may run in any order.
template <class Body>
__global__ void __launch_bounds__(Body::threads) kernel(const __grid_constant__ Body body) {
  body(blockIdx.x, threadIdx.x);
}

template <class Body>
void launch(Body& body, std::size_t blocks, Stream stream) {
  static_assert(sizeof(Body) <= 32764, "CUDA's limit on the parameters of a kernel");
  if (blocks == 0) return;
  void* argument = &body;
  check(cudaLaunchKernel(&kernel<Body>, dim3(static_cast<unsigned>(blocks)), dim3(Body::threads),
                         &argument, 0, native(stream)),
        "launching a gradsync kernel");
}

/// CUDA loads a kernel at its first launch, and may then wait for a collective that is running.
template <class... Bodies>
void preload() {
  const auto load = [](auto* entry) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(entry)),
          "loading gradsync's kernels (are they compiled for this GPU?)");
  };
  (load(static_cast<void (*)(Bodies)>(&kernel<Bodies>)), ...);
}

__host__ __device__ constexpr std::size_t divide_up(std::size_t count, std::size_t by) {
  return (count + by - 1) / by;
}

}  // namespace gradsync::detail::gpu
