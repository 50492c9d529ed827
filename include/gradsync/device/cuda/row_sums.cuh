#pragma once

// Adds up rows by key: one upload, a radix sort and two kernels, with no wait of the host.
//
// `thrust::reduce_by_key` waits for the stream even under `par_nosync`, to return its end, and its
// order of additions may differ between runs. `thrust::sort_by_key` is this CUB sort, but cannot
// say beforehand how much memory it will take, sorts all bits, and is slower to compile.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>
#include <numeric>
#include <span>
#include <utility>

#include "gradsync/core/device.hpp"
#include "gradsync/device/cuda/row_kernels.cuh"
#include "gradsync/device/cuda/uploads.hpp"

namespace gradsync::detail::gpu {

class CudaRowSums final : public RowSums {
 public:
  /// Loads the kernels, and waits for `stream`.
  CudaRowSums(Device& device, int index, Stream stream) : device_(device), index_(index) {
    const OnDevice on(index_);
    preload<ChunkSumsBody, RowSumsBody>();
    // CUB's kernels have no names to preload them by, so this runs those for one tile and for many.
    constexpr std::size_t many = 16384;
    reserve(many, 0, stream);
    const Layout layout(many, 0);
    check(cudaMemsetAsync(scratch_.get(), 0, layout.chunk_sums, native(stream)), "cudaMemsetAsync");
    for (const std::size_t count : {std::size_t{2}, many}) (void)sort(layout, count, 1, stream);
    check(cudaStreamSynchronize(native(stream)), "work on the GPU");
  }

  ~CudaRowSums() override {
    const OnDevice on(index_);
    const RelaxedCaptureMode relaxed;
    (void)cudaDeviceSynchronize();
  }

  void reserve(std::size_t count, std::size_t width, Stream stream) override {
    const OnDevice on(index_);
    Pairs none;
    std::size_t bytes = 0;
    sort_pairs(nullptr, bytes, none, count, 32, stream);
    bytes += Layout(count, width).cub;
    if (bytes <= scratch_bytes_) return;
    Owner old = std::exchange(scratch_, device_.allocate_async(bytes, stream));
    scratch_bytes_ = bytes;
    if (old) device_.hold({&old, 1}, stream);
  }

  void sum(View to, ConstView from, std::span<const std::uint32_t> keys, std::size_t width,
           double scale, Stream stream) override {
    if (to.count == 0) return;
    const OnDevice on(index_);
    if (is_capturing(stream)) {
      throw UsageError("sparse gradients cannot be captured: their row ids are on the host.");
    }
    const std::size_t to_rows = to.count / width;
    const Layout layout(keys.size(), width);
    Pairs sorted;
    if (!keys.empty()) {
      upload(layout, keys, stream);
      sorted = sort(layout, keys.size(), static_cast<int>(std::bit_width(to_rows)), stream);
    }
    const SortedRows rows{sorted.keys.Current(),
                          sorted.positions.Current(),
                          from.data,
                          at<double>(layout.chunk_sums),
                          static_cast<std::uint32_t>(keys.size()),
                          width};
    const std::size_t row_threads = divide_up(width * size_of(from.dtype), vector_bytes);
    ChunkSumsBody chunks{rows, from.dtype};
    launch(chunks, divide_up(keys.size() / SortedRows::chunk * row_threads, ChunkSumsBody::threads),
           stream);
    RowSumsBody sums{rows, to.data, to_rows, scale, to.dtype};
    launch(sums, divide_up(to_rows * row_threads, RowSumsBody::threads), stream);
  }

 private:
  /// The scratch holds the keys, their positions, a second array for each, the chunks' sums, and
  /// then CUB's own memory. These are bytes.
  struct Layout {
    Layout(std::size_t count, std::size_t width)
        : array(divide_up(count * sizeof(std::uint32_t), 256) * 256),
          chunk_sums(4 * array),
          cub(chunk_sums + (count / SortedRows::chunk * width * sizeof(double))) {}

    std::size_t array;
    std::size_t chunk_sums;
    std::size_t cub;
  };

  struct Pairs {
    cub::DoubleBuffer<std::uint32_t> keys;
    cub::DoubleBuffer<std::uint32_t> positions;
  };

  template <class T>
  [[nodiscard]] T* at(std::size_t offset) const noexcept {
    return reinterpret_cast<T*>(static_cast<std::byte*>(scratch_.get()) + offset);
  }

  void upload(const Layout& layout, std::span<const std::uint32_t> keys, Stream stream) {
    uploads_.upload(scratch_.get(), layout.array + keys.size_bytes(), stream, [&](void* host) {
      auto* words = static_cast<std::uint32_t*>(host);
      std::copy(keys.begin(), keys.end(), words);
      std::uint32_t* positions = words + (layout.array / sizeof(std::uint32_t));
      std::iota(positions, positions + keys.size(), 0U);
    });
  }

  /// The sort is stable, which fixes the order of the additions.
  [[nodiscard]] Pairs sort(const Layout& layout, std::size_t count, int bits, Stream stream) const {
    const auto array = [&](std::size_t i) { return at<std::uint32_t>(i * layout.array); };
    Pairs pairs{{array(0), array(2)}, {array(1), array(3)}};
    std::size_t bytes = scratch_bytes_ - layout.cub;
    sort_pairs(at<std::byte>(layout.cub), bytes, pairs, count, bits, stream);
    return pairs;
  }

  static void sort_pairs(void* scratch, std::size_t& bytes, Pairs& pairs, std::size_t count,
                         int bits, Stream stream) {
    (void)cudaGetLastError();  // CUB would report as its own whatever failed last on this thread
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, pairs.keys, pairs.positions,
                                          static_cast<int>(count), 0, bits, native(stream)),
          "cub::DeviceRadixSort::SortPairs");
  }

  Device& device_;
  int index_;
  Buffer scratch_;
  std::size_t scratch_bytes_ = 0;
  Uploads uploads_;
};

}  // namespace gradsync::detail::gpu
