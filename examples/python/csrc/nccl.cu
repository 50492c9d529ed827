#include "nccl.hpp"

#include <utility>

#include "gradsync/backend/nccl.cuh"

namespace gradsync::python {

backend::Any nccl_over(backend::Any host, int device,
                       std::function<Buffer(std::size_t)> allocator) {
  NcclOptions options;
  options.device = device;
  options.allocator = std::move(allocator);
  return backend::Nccl(std::move(host), std::move(options));
}

}  // namespace gradsync::python
