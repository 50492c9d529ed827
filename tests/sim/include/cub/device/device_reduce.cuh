#pragma once

// CUB's kernels have barriers, so this stands in for the one call that gradsync makes.

#include <cuda_runtime.h>

#include <cstddef>

namespace cub {

struct DeviceReduce {
  static cudaError_t Sum(void* scratch, std::size_t& scratch_bytes, double* in, double* out,
                         int count, cudaStream_t stream = nullptr) {
    constexpr std::size_t needed = 256;
    if (scratch == nullptr) {
      scratch_bytes = needed;
      return cudaSuccess;
    }
    if (scratch_bytes < needed) return cudaErrorInvalidValue;
    const sim::Inside inside;
    return sim::launch(stream, [=] {
      (void)sim::touch(scratch, needed, 1, true);
      double sum = 0;
      for (int i = 0; i < count; ++i) sum += __ldca(in + i);
      __stwb(out, sum);
    });
  }
};

}  // namespace cub
