#pragma once

// CUB's kernels have barriers, so this stands in for the one call that gradsync makes.

#include <cuda_runtime.h>

#include <cstddef>

namespace cub {

struct DeviceReduce {
  static cudaError_t Sum(void* scratch, std::size_t& scratch_bytes, double* in, double* out,
                         int count, cudaStream_t stream = nullptr) {
    constexpr std::size_t needed = 256;
    // Like CUB, it takes an error that the thread has not collected for its own.
    if (const cudaError_t earlier = cudaGetLastError(); earlier != cudaSuccess) return earlier;
    if (scratch == nullptr) {
      scratch_bytes = needed;
      return cudaSuccess;
    }
    if (scratch_bytes < needed) return cudaErrorInvalidValue;
    const sim::Inside inside;
    static const char for_one_block = 0;
    static const char for_many_blocks = 1;
    sim::load(count <= 8192 ? &for_one_block : &for_many_blocks);
    return sim::launch(stream, [=] {
      (void)sim::touch(scratch, needed, 1, true);
      double sum = 0;
      if (count > 0) {
        const auto* values = static_cast<double*>(sim::touch(in, count * sizeof(double), 8, false));
        for (int i = 0; i < count; ++i) sum += values[i];
      }
      __stwb(out, sum);
    });
  }
};

}  // namespace cub
