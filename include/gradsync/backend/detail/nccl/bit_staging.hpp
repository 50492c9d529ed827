#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "gradsync/core/device.hpp"
#include "gradsync/device/cuda/runtime.hpp"

namespace gradsync::detail::gpu {

/// Carries bits to the device and back as one byte each. NCCL has no OR, but it has a maximum.
class BitStaging {
 public:
  static constexpr std::size_t most_words = std::size_t{1} << 14U;

  // Pinned, since a copy with pageable memory would block without a deadline.
  explicit BitStaging(Device& device) : device_(device.allocate(most_words * 64)) {
    void* pinned = nullptr;
    check(cudaMallocHost(&pinned, most_words * 64), "cudaMallocHost");
    host_ = {static_cast<std::uint8_t*>(pinned), [](void* data) { (void)cudaFreeHost(data); }};
  }

  View upload(std::span<const std::uint64_t> words, Stream stream) {
    const std::size_t bits = words.size() * 64;
    for (std::size_t i = 0; i < bits; ++i) {
      host_.get()[i] = static_cast<std::uint8_t>((words[i / 64] >> (i % 64)) & 1U);
    }
    check(cudaMemcpyAsync(device_.get(), host_.get(), bits, cudaMemcpyHostToDevice, native(stream)),
          "cudaMemcpyAsync");
    return {device_.get(), bits, DType::u8, Memory::cuda};
  }

  void download(View bytes, Stream stream) {
    check(cudaMemcpyAsync(host_.get(), bytes.data, bytes.count, cudaMemcpyDeviceToHost,
                          native(stream)),
          "cudaMemcpyAsync");
  }

  /// Once the download has run.
  void unpack(std::span<std::uint64_t> words) const {
    for (std::size_t i = 0; i < words.size() * 64; ++i) {
      words[i / 64] |= (std::uint64_t{host_.get()[i]} & 1U) << (i % 64);
    }
  }

 private:
  std::shared_ptr<std::uint8_t> host_;
  Buffer device_;  // dropped first, which waits for the device
};

}  // namespace gradsync::detail::gpu
