#pragma once

// The kernels of the narrow wires.

#include <cstddef>
#include <cstdint>

#include "gradsync/device/cuda/access.cuh"
#include "gradsync/device/cuda/launch.cuh"

namespace gradsync::detail::gpu {

/// A thread adds 16 bytes of each row.
struct SumRowsBody {
  static constexpr unsigned threads = 256;

  void* to;
  const void* rows;
  std::size_t count;
  std::size_t row_count;
  double scale;
  DType dtype;

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    with_floating(dtype,
                  [&](auto type) { run<decltype(type)>((std::size_t{block} * threads) + thread); });
  }

 private:
  template <class T>
  GRADSYNC_DEVICE void run(std::size_t index) const {
    const std::size_t at = index * lanes<T>;
    if (at >= count) return;
    Array<Wide<T>, lanes<T>> sums{};
    for (std::size_t row = 0; row < row_count; ++row) {
      const auto values = load_some(static_cast<const T*>(rows) + (row * count) + at, count - at);
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < lanes<T>; ++i) sums[i] += convert<Wide<T>>(values[i]);
    }
    Vector<T> result;
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < lanes<T>; ++i) {
      result[i] = scaled<T>(sums[i], static_cast<Wide<T>>(scale));
    }
    store_some(static_cast<T*>(to) + at, count - at, result);
  }
};

inline void launch_sum_rows(View to, ConstView rows, double scale, Stream stream) {
  SumRowsBody body{to.data, rows.data, to.count, rows.count / to.count, scale, to.dtype};
  launch(body, divide_up(to.bytes(), std::size_t{SumRowsBody::threads} * vector_bytes), stream);
}

/// The largest `value` in the half of the warp that `thread` is in. All of its 16 threads call
/// this.
GRADSYNC_DEVICE std::uint32_t half_warp_max(std::uint32_t value, unsigned thread) {
  const unsigned mask = 0xffffU << (thread & 16U);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  for (int by = 8; by > 0; by /= 2) value = max(value, __shfl_xor_sync(mask, value, by));
  return value;
#else
  return __reduce_max_sync(mask, value);
#endif
}

/// A thread encodes four values, so half a warp has one block and covers consecutive memory.
struct QuantizeBody {
  static constexpr unsigned threads = 256;

  QuantizedBlock* blocks;
  float* values;
  std::size_t count;  ///< Blocks.
  Feedback feedback;

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    constexpr unsigned width = lanes<float>;
    static_assert(QuantizedBlock::size / width == 16);
    const std::size_t at = ((std::size_t{block} * threads) + thread) * width;
    if (at >= count * QuantizedBlock::size) return;
    Vector<float> own = load_some(values + at, width);
    std::uint32_t top = 0;
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < width; ++i) top = larger_magnitude(top, own[i]);
    const Quantizer quantizer(half_warp_max(top, thread));

    const bool fed = feedback.reaches(at / QuantizedBlock::size);
    Vector<float> waiting{};
    if (fed) {
      const Vector<float> residual = load_some(feedback.residual + at, width);
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < width; ++i) waiting[i] = quantizer.feed_back(own[i], residual[i]);
    }
    Array<std::int8_t, width> codes{};
    if (quantizer.has_codes()) {
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < width; ++i) {
        codes[i] = quantizer.encode(own[i]);
        if (fed) own[i] += waiting[i];
      }
    }
    if (fed || quantizer.has_codes()) store_some(values + at, width, own);
    QuantizedBlock* target = blocks + (at / QuantizedBlock::size);
    store(&target->codes[at % QuantizedBlock::size], codes);
    if (at % QuantizedBlock::size == 0) store(&target->scale, quantizer.scale);
  }
};

inline void launch_quantize(View blocks, View values, Feedback feedback, Stream stream) {
  QuantizeBody body{static_cast<QuantizedBlock*>(blocks.data), static_cast<float*>(values.data),
                    values.count / QuantizedBlock::size, feedback};
  launch(body, divide_up(values.bytes(), std::size_t{QuantizeBody::threads} * vector_bytes),
         stream);
}

/// A thread decodes and adds four values of each row.
struct DequantizeBody {
  static constexpr unsigned threads = 256;

  float* values;
  const QuantizedBlock* blocks;
  std::size_t count;  ///< Blocks in a row.
  std::size_t row_count;

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    constexpr unsigned width = lanes<float>;
    const std::size_t at = ((std::size_t{block} * threads) + thread) * width;
    if (at >= count * QuantizedBlock::size) return;
    Vector<float> sums{};
    for (std::size_t row = 0; row < row_count; ++row) {
      const QuantizedBlock* source = blocks + (row * count) + (at / QuantizedBlock::size);
      const auto codes = load<Array<std::int8_t, width>>(&source->codes[at % QuantizedBlock::size]);
      QuantizedBlock part;
      part.scale = load<float>(&source->scale);
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < width; ++i) {
        part.codes[i] = codes[i];
        sums[i] += dequantized(part, i);
      }
    }
    store_some(values + at, width, sums);
  }
};

inline void launch_dequantize(View values, ConstView blocks, Stream stream) {
  const std::size_t count = values.count / QuantizedBlock::size;
  DequantizeBody body{static_cast<float*>(values.data),
                      static_cast<const QuantizedBlock*>(blocks.data), count,
                      blocks.bytes() / sizeof(QuantizedBlock) / count};
  launch(body, divide_up(values.bytes(), std::size_t{DequantizeBody::threads} * vector_bytes),
         stream);
}

/// A `HalfBlock` is aligned to 4 bytes, so its values move in pairs.
using HalfPair = Array<Half, 2>;

/// A thread encodes four values, as in `QuantizeBody`.
struct ToHalvesBody {
  static constexpr unsigned threads = 256;

  HalfBlock* blocks;
  const float* values;
  std::size_t count;  ///< Blocks.

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    constexpr unsigned width = lanes<float>;
    static_assert(HalfBlock::size / width == 16);
    const std::size_t at = ((std::size_t{block} * threads) + thread) * width;
    if (at >= count * HalfBlock::size) return;
    const Vector<float> own = load_some(values + at, width);
    std::uint32_t top = 0;
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < width; ++i) top = larger_magnitude(top, own[i]);
    const HalfScaler scaler(half_warp_max(top, thread));

    HalfBlock* target = blocks + (at / HalfBlock::size);
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < width; i += 2) {
      store(&target->values[(at % HalfBlock::size) + i],
            HalfPair{{scaler.encode(own[i]), scaler.encode(own[i + 1])}});
    }
    if (at % HalfBlock::size == 0) store(&target->scale, scaler.scale);
  }
};

inline void launch_to_halves(View blocks, ConstView values, Stream stream) {
  ToHalvesBody body{static_cast<HalfBlock*>(blocks.data), static_cast<const float*>(values.data),
                    values.count / HalfBlock::size};
  launch(body, divide_up(values.bytes(), std::size_t{ToHalvesBody::threads} * vector_bytes),
         stream);
}

/// A thread decodes and adds four values of each row.
struct FromHalvesBody {
  static constexpr unsigned threads = 256;

  float* values;
  const HalfBlock* blocks;
  std::size_t count;  ///< Blocks in a row.
  std::size_t row_count;
  float scale;

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    constexpr unsigned width = lanes<float>;
    const std::size_t at = ((std::size_t{block} * threads) + thread) * width;
    if (at >= count * HalfBlock::size) return;
    Vector<float> sums{};
    for (std::size_t row = 0; row < row_count; ++row) {
      const HalfBlock* source = blocks + (row * count) + (at / HalfBlock::size);
      const auto block_scale = load<float>(&source->scale);
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < width; i += 2) {
        const auto pair = load<HalfPair>(&source->values[(at % HalfBlock::size) + i]);
        sums[i] += from_half(pair[0], block_scale);
        sums[i + 1] += from_half(pair[1], block_scale);
      }
    }
    GRADSYNC_UNROLL
    for (unsigned i = 0; i < width; ++i) sums[i] *= scale;
    store_some(values + at, width, sums);
  }
};

inline void launch_from_halves(View values, ConstView blocks, double scale, Stream stream) {
  const std::size_t count = values.count / HalfBlock::size;
  FromHalvesBody body{static_cast<float*>(values.data), static_cast<const HalfBlock*>(blocks.data),
                      count, blocks.bytes() / sizeof(HalfBlock) / count, static_cast<float>(scale)};
  launch(body, divide_up(values.bytes(), std::size_t{FromHalvesBody::threads} * vector_bytes),
         stream);
}

}  // namespace gradsync::detail::gpu
