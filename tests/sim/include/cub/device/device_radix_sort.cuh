#pragma once

// CUB's kernels have barriers, so this stands in for the one sort that gradsync calls. It makes as
// many launches as CUB does: one for a single tile, or else two and one for each 8 bits.

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace cub {

template <class T>
struct DoubleBuffer {
  DoubleBuffer() = default;
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1U]; }

  std::array<T*, 2> d_buffers{};
  unsigned selector = 0;
};

struct DeviceRadixSort {
  using Words = DoubleBuffer<std::uint32_t>;

  static cudaError_t SortPairs(void* scratch, std::size_t& scratch_bytes, Words& keys,
                               Words& values, int count, int begin_bit, int end_bit,
                               cudaStream_t stream) {
    const bool one_tile = count <= 256 * 19;
    const std::size_t needed = one_tile ? 1 : 4096 + (static_cast<std::size_t>(count) / 4);
    // Like CUB, it takes an error that the thread has not collected for its own.
    if (const cudaError_t earlier = cudaGetLastError(); earlier != cudaSuccess) return earlier;
    if (scratch == nullptr) {
      scratch_bytes = needed;
      return cudaSuccess;
    }
    if (scratch_bytes < needed) return cudaErrorInvalidValue;
    const sim::Inside inside;
    static const char for_one_tile = 0;
    static const char for_many_tiles = 1;
    sim::load(one_tile ? &for_one_tile : &for_many_tiles);
    cudaError_t status = cudaSuccess;
    for (int i = 0; i < (one_tile ? 0 : 2); ++i) {
      status = sim::launch(stream, [=] { sim::note(scratch, needed, true); });
    }
    const int digit = one_tile ? end_bit - begin_bit : 8;
    for (int bit = begin_bit; bit < end_bit && status == cudaSuccess; bit += digit) {
      const std::uint32_t mask = ~0U >> (32 - std::min(digit, end_bit - bit)) << bit;
      status = sim::launch(stream, [=] { sort_by_digit(keys, values, count, mask); });
      keys.selector ^= 1U;
      values.selector ^= 1U;
    }
    return status;
  }

 private:
  static void sort_by_digit(Words keys, Words values, std::size_t count, std::uint32_t mask) {
    const auto words = [count](std::uint32_t* address, bool write) {
      return static_cast<std::uint32_t*>(sim::touch(address, count * 4, 4, write));
    };
    const std::uint32_t* key = words(keys.Current(), false);
    const std::uint32_t* value = words(values.Current(), false);
    std::vector<std::uint64_t> order(count);  // the digit, then the place, which makes it stable
    for (std::size_t i = 0; i < count; ++i) order[i] = (std::uint64_t{key[i] & mask} << 32U) | i;
    if (!std::is_sorted(order.begin(), order.end())) std::sort(order.begin(), order.end());
    std::uint32_t* sorted_key = words(keys.Alternate(), true);
    std::uint32_t* sorted_value = words(values.Alternate(), true);
    for (std::size_t i = 0; i < count; ++i) {
      sorted_key[i] = key[order[i] & 0xffffffffU];
      sorted_value[i] = value[order[i] & 0xffffffffU];
    }
  }
};

}  // namespace cub
