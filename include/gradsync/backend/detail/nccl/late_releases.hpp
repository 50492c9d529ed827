#pragma once

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/nccl/communicator.hpp"

namespace gradsync::detail::gpu {

/// Communicators that NCCL is still freeing after their backend is gone. The process waits for them
/// when it exits, so that no thread is inside CUDA while that shuts down.
class LateReleases {
 public:
  /// The wait at exit ends `patience` from now at the latest.
  static void add(std::shared_ptr<Communicator> communicator, Seconds patience) {
    static LateReleases all;
    const std::scoped_lock lock(all.mutex_);
    std::erase_if(all.pending_, [](const auto& earlier) { return earlier->released(); });
    all.pending_.push_back(std::move(communicator));
    all.limit_ = std::max(all.limit_, Clock::now() + std::chrono::ceil<Clock::duration>(patience));
  }

 private:
  ~LateReleases() {
    if (getpid() != process_) return;
    for (const auto& communicator : pending_) communicator->await_release(limit_ - Clock::now());
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Communicator>> pending_;
  Clock::time_point limit_;
  pid_t process_ = getpid();
};

}  // namespace gradsync::detail::gpu
