#pragma once

// Scales gradients in place and measures their squared norm. One pass leaves a partial sum for each
// thread, and CUB adds those up.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cub/device/device_reduce.cuh>
#include <span>

#include "gradsync/device/cuda/table.cuh"

namespace gradsync::detail::gpu {

struct MeasureEntry {
  void* data;
  std::uint32_t count;
  DType dtype;
};

/// Which thread adds an element, and when, depends on the sizes alone and not on alignment.
struct MeasureBody {
  using Tiles = DefaultTiling;
  static constexpr unsigned threads = Tiles::threads;
  static constexpr unsigned capacity = 192;
  static constexpr std::size_t most_blocks = 1024;  // about what a large GPU runs at once

  Table<MeasureEntry, capacity> table;
  double scale;
  double* partials;
  unsigned blocks;
  bool continued;  ///< An earlier launch has left its sums in `partials`.

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    double* partial = partials + (std::size_t{block} * threads) + thread;
    double sum = continued ? load<double>(partial) : 0;
    for (std::uint32_t next = block; next < table.tiles(); next += blocks) {
      std::uint32_t tile = next;
      const MeasureEntry entry = table.find(tile);
      with_floating(entry.dtype,
                    [&](auto type) { sum += run_tile<decltype(type)>(entry, tile, thread); });
    }
    store(partial, sum);
  }

 private:
  template <class T>
  GRADSYNC_DEVICE double run_tile(const MeasureEntry& entry, unsigned tile, unsigned thread) const {
    constexpr unsigned stride = threads * lanes<T>;
    const unsigned first = (tile * Tiles::unroll * stride) + (thread * lanes<T>);
    if (first >= entry.count) return 0;
    auto* data = static_cast<T*>(entry.data);
    Array<uint4, Tiles::unroll> words{};
    GRADSYNC_UNROLL
    for (unsigned u = 0; u < Tiles::unroll; ++u) {
      const unsigned at = first + (u * stride);
      if (at < entry.count) words[u] = same_bits<uint4>(load_some(data + at, entry.count - at));
    }
    double sum = 0;
    GRADSYNC_UNROLL
    for (unsigned u = 0; u < Tiles::unroll; ++u) {
      const unsigned at = first + (u * stride);
      if (at >= entry.count) break;
      auto values = same_bits<Vector<T>>(words[u]);
      if (scale != 1) {
        GRADSYNC_UNROLL
        for (unsigned i = 0; i < lanes<T>; ++i) {
          values[i] = scaled<T>(values[i], static_cast<Wide<T>>(scale));
        }
        store_some(data + at, entry.count - at, values);
      }
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < lanes<T>; ++i) sum += squared(values[i]);
    }
    return sum;
  }
};

/// The device memory that measuring needs: the partial sums, then CUB's own.
class MeasureScratch {
 public:
  MeasureScratch() { sum(nullptr, fold_bytes_, nullptr, nullptr, most_partials, {}); }

  [[nodiscard]] std::size_t bytes() const noexcept {
    return (most_partials * sizeof(double)) + fold_bytes_;
  }

  /// Makes CUDA load CUB's kernels now, since loading in mid-step can wait for the device. They
  /// cannot be named, so this runs them: CUB has one for a short input and others for a long one.
  void preload_fold(void* scratch) const {
    auto* partials = static_cast<double*>(scratch);
    constexpr std::size_t many = most_partials / 16;
    check(cudaMemsetAsync(partials, 0, many * sizeof(double), nullptr), "cudaMemsetAsync");
    for (const std::size_t count : {std::size_t{1}, many})
      fold(partials, count, partials + many, {});
    check(cudaStreamSynchronize(nullptr), "work on the GPU");
  }

  void measure(void* scratch, std::span<const View> views, double scale, double* squared_norm,
               Stream stream) const {
    using Tiles = MeasureBody::Tiles;
    const auto list = [&](const auto& add) {
      for (const View& view : views) {
        for (std::size_t done = 0; done < view.count; done += Tiles::longest) {
          const View part = view.slice(done, std::min(view.count - done, +Tiles::longest));
          add(MeasureEntry{part.data, static_cast<std::uint32_t>(part.count), part.dtype},
              divide_up(part.bytes(), Tiles::tile_bytes));
        }
      }
    };
    MeasureBody body;
    body.scale = scale;
    body.partials = static_cast<double*>(scratch);
    body.blocks =
        static_cast<unsigned>(std::min(workload_of(list).tiles, +MeasureBody::most_blocks));
    body.continued = false;
    body.table.fill(list, [&] {
      launch(body, body.blocks, stream);
      body.continued = true;
    });
    fold(body.partials, std::size_t{body.blocks} * MeasureBody::threads, squared_norm, stream);
  }

 private:
  static constexpr std::size_t most_partials = MeasureBody::most_blocks * MeasureBody::threads;

  void fold(double* partials, std::size_t count, double* total, Stream stream) const {
    std::size_t bytes = fold_bytes_;
    sum(partials + most_partials, bytes, partials, total, count, stream);
  }

  static void sum(void* scratch, std::size_t& bytes, double* values, double* total,
                  std::size_t count, Stream stream) {
    // CUB would report as its own whatever failed last on this thread, such as an allocation that
    // the caller has retried.
    (void)cudaGetLastError();
    check(cub::DeviceReduce::Sum(scratch, bytes, values, total, static_cast<int>(count),
                                 native(stream)),
          "cub::DeviceReduce::Sum");
  }

  std::size_t fold_bytes_ = 0;
};

}  // namespace gradsync::detail::gpu
