#pragma once

// The seam between the extension and its GPU backend, which is apart so that only it needs nvcc.

#include <cstddef>
#include <functional>
#include <map>
#include <string>

#include "gradsync/backend/any.hpp"

namespace gradsync::python {

struct GpuSettings {
  int device = 0;
  Stream stream{};
  /// PyTorch's caching allocator, for `stream` or for PyTorch's current one.
  std::function<Buffer(std::size_t, Stream)> allocator{};
  /// Fields of the process group's `ncclConfig_t`, by PyTorch's names for them.
  std::map<std::string, int> config{};
  std::string network{};
  bool register_buffers = false;
};

/// Replaces a host backend with NCCL, which keeps it as its control channel.
extern "C" [[gnu::visibility("default")]] void gradsync_nccl_backend(backend::Any& backend,
                                                                     const GpuSettings& settings);

}  // namespace gradsync::python
