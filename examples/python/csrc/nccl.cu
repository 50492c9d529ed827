#include "nccl.hpp"

#include <utility>

#include "gradsync/backend/nccl.cuh"

namespace gradsync::python {

void gradsync_nccl_backend(backend::Any& backend, const GpuSettings& settings) {
  NcclOptions options;
  options.device = settings.device;
  options.stream = settings.stream;
  options.allocator = settings.allocator;
  options.register_buffers = settings.register_buffers;
  backend = backend::Nccl(std::move(backend), std::move(options));
}

}  // namespace gradsync::python
