#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/device/cuda/runtime.hpp"

namespace gradsync::detail::gpu {

/// Keeps owners until the work that reads their memory has run. It only ever polls, and it
/// allocates only when the host is further ahead of the device than it has been before.
class Holds {
 public:
  Holds() {
    batches_.resize(initial_batches);
    for (Batch& batch : batches_) batch.read = make_event();
    owners_.reserve(initial_owners);
  }

  void add(std::span<Owner> owners, Stream stream) {
    release_finished();
    if (open_ == batches_.size()) batches_.push_back({make_event(), 0});
    Batch& batch = batches_[open_];
    check(cudaEventRecord(batch.read.get(), native(stream)), "cudaEventRecord");
    for (Owner& owner : owners) owners_.push_back(std::move(owner));
    batch.owners = owners.size();
    ++open_;
  }

  /// Oldest first: a later batch that has run waits for those before it.
  void release_finished() {
    if (open_ == 0) return;
    const RelaxedCaptureMode relaxed;
    auto batch = batches_.begin();
    auto owner = owners_.begin();
    for (; open_ > 0 && has_happened(batch->read.get()); ++batch, --open_) {
      owner += static_cast<std::ptrdiff_t>(batch->owners);
    }
    std::rotate(batches_.begin(), batch, batches_.end());
    owners_.erase(owners_.begin(), owner);
  }

  /// Waits until no held memory is being read.
  void wait() noexcept {
    for (std::size_t i = 0; i < open_; ++i) (void)cudaEventSynchronize(batches_[i].read.get());
  }

 private:
  static constexpr std::size_t initial_batches = 128;
  static constexpr std::size_t initial_owners = 4096;

  struct Batch {
    Owned<cudaEvent_t> read;
    std::size_t owners = 0;
  };

  std::vector<Batch> batches_;
  std::size_t open_ = 0;
  std::vector<Owner> owners_;
};

}  // namespace gradsync::detail::gpu
