// Every kernel of gradsync, for check_kernels.py.

#include "gradsync/device/cuda/adamw.cuh"
#include "gradsync/device/cuda/device.cuh"

void instantiate() {
  const gradsync::CudaDevice device;
  gradsync::detail::gpu::launch_adamw({}, {}, {});
}
