#pragma once

#include <cstddef>
#include <functional>

#include "gradsync/backend/any.hpp"

namespace gradsync::python {

/// NCCL on a GPU, with `host` as its control channel. It is apart so that only it needs nvcc.
backend::Any nccl_over(backend::Any host, int device, std::function<Buffer(std::size_t)> allocator);

}  // namespace gradsync::python
