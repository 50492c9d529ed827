#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <memory>
#include <vector>

#include "gradsync/device/cuda/runtime.hpp"

namespace gradsync::detail::gpu {

/// Copies to the device through pinned buffers, since a copy from pageable memory may wait for its
/// stream. A buffer is reused once its copy has run, and a new one is allocated only if no idle one
/// is large enough. Destroy it only when the copies have run.
class Uploads {
 public:
  /// `fill(host)` writes the bytes.
  template <class Fill>
  void upload(void* to, std::size_t bytes, Stream stream, const Fill& fill) {
    Staging& staging = take(bytes);
    fill(staging.memory.get());
    check(cudaMemcpyAsync(to, staging.memory.get(), bytes, cudaMemcpyHostToDevice, native(stream)),
          "cudaMemcpyAsync");
    staging.busy = true;
    check(cudaEventRecord(staging.copied.get(), native(stream)), "cudaEventRecord");
  }

 private:
  struct FreeHost {
    void operator()(void* memory) const noexcept { (void)cudaFreeHost(memory); }
  };
  struct Staging {
    std::unique_ptr<void, FreeHost> memory;
    std::size_t bytes;
    Owned<cudaEvent_t> copied;
    bool busy = false;
  };

  /// The smallest idle buffer that is large enough. It moves to the back of the queue.
  Staging& take(std::size_t bytes) {
    const RelaxedCaptureMode relaxed;
    for (Staging& staging : queue_) {
      if (staging.busy && !has_happened(staging.copied.get())) break;
      staging.busy = false;
    }
    auto best = queue_.end();
    for (auto next = queue_.begin(); next != queue_.end(); ++next) {
      if (next->busy || next->bytes < bytes) continue;
      if (best == queue_.end() || next->bytes < best->bytes) best = next;
    }
    if (best != queue_.end()) {
      std::rotate(best, best + 1, queue_.end());
    } else {
      Staging added{nullptr, std::bit_ceil(std::max<std::size_t>(bytes, 4096)), make_event()};
      void* memory = nullptr;
      check(cudaMallocHost(&memory, added.bytes), "allocating pinned host memory");
      added.memory.reset(memory);
      queue_.push_back(std::move(added));
    }
    return queue_.back();
  }

  std::vector<Staging> queue_;  ///< In the order of their last copies.
};

}  // namespace gradsync::detail::gpu
