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

/// A thread encodes one block in its registers, so finding the largest value takes no barrier.
struct QuantizeBody {
  static constexpr unsigned threads = 128;

  QuantizedBlock* blocks;
  float* values;
  std::size_t count;  ///< Blocks.

  GRADSYNC_DEVICE void operator()(unsigned block, unsigned thread) const {
    const std::size_t index = (std::size_t{block} * threads) + thread;
    if (index >= count) return;
    constexpr unsigned width = lanes<float>;
    float* first = values + (index * QuantizedBlock::size);
    Array<float, QuantizedBlock::size> own;
    GRADSYNC_UNROLL
    for (unsigned at = 0; at < QuantizedBlock::size; at += width) {
      const auto some = load_some(first + at, width);
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < width; ++i) own[at + i] = some[i];
    }
    QuantizedBlock encoded;
    quantize_block(encoded, own.items);
    store(&blocks[index].scale, encoded.scale);
    GRADSYNC_UNROLL
    for (unsigned at = 0; at < QuantizedBlock::size; at += width) {
      Vector<float> errors;
      Array<std::int8_t, width> codes;
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < width; ++i) {
        errors[i] = own[at + i];
        codes[i] = encoded.codes[at + i];
      }
      store_some(first + at, width, errors);
      store(&blocks[index].codes[at], codes);
    }
  }
};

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

}  // namespace gradsync::detail::gpu
