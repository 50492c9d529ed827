#pragma once

// The host's loops. Each works through whole blocks of a constant length, which compilers turn into
// vector code, and pads the last one. Blocks go through memcpy, so pointers need no alignment.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

#include "gradsync/device/element.hpp"
#include "gradsync/device/host/copy.hpp"
#include "gradsync/device/host/dispatch.hpp"
#include "gradsync/device/host/sum_operands.hpp"

namespace gradsync::detail {

inline constexpr std::size_t block_length = 32;

template <class T>
GRADSYNC_ELEMENT T load_at(const void* base, std::size_t index) {
  std::conditional_t<std::is_arithmetic_v<T>, T, std::uint16_t> raw;
  std::memcpy(&raw, static_cast<const std::byte*>(base) + (index * sizeof(T)), sizeof(T));
  if constexpr (std::is_arithmetic_v<T>) {
    return raw;
  } else {
    T value;
    value.bits = raw;
    return value;
  }
}

template <class T>
GRADSYNC_ELEMENT void store_at(void* base, std::size_t index, T value) {
  std::byte* where = static_cast<std::byte*>(base) + (index * sizeof(T));
  if constexpr (std::is_arithmetic_v<T>) {
    std::memcpy(where, &value, sizeof(T));
  } else {
    const std::uint16_t raw = value.bits;
    std::memcpy(where, &raw, sizeof(T));
  }
}

/// How many elements ahead a loop asks for its data. The processor's own prefetcher stops at the
/// end of each page, and loses its way when one instruction reads several arrays in turn.
template <class T>
inline constexpr std::size_t lead = 4096 / sizeof(T);

template <class T, std::size_t length>
GRADSYNC_HOST_INLINE void prefetch(const void* base, std::size_t index) {
  for (std::size_t byte = 0; byte + 64 <= length * sizeof(T); byte += 64) {
    __builtin_prefetch(static_cast<const std::byte*>(base) + (index * sizeof(T)) + byte);
  }
}

// Promises that iterations are independent: a target is its source or is apart from it.
#if defined(__clang__)
#define GRADSYNC_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#elif defined(__GNUC__)
#define GRADSYNC_INDEPENDENT _Pragma("GCC ivdep")
#else
#define GRADSYNC_INDEPENDENT
#endif

template <class To, class From, bool add>
struct TransferLoop {
  GRADSYNC_HOST_INLINE static void run(void* to, const void* from, std::size_t blocks,
                                       Wide<To, From> scale) {
    for (std::size_t first = 0; first < blocks * block_length; first += block_length) {
      const std::size_t ahead = std::min(first + lead<From>, (blocks - 1) * block_length);
      prefetch<From, block_length>(from, ahead);
      prefetch<To, block_length>(to, ahead);
      GRADSYNC_INDEPENDENT
      for (std::size_t k = 0; k < block_length; ++k) {
        const auto value = load_at<From>(from, first + k);
        if constexpr (add) {
          store_at(to, first + k, scaled_added(load_at<To>(to, first + k), value, scale));
        } else {
          store_at(to, first + k, scaled<To>(value, scale));
        }
      }
    }
  }
};

template <class To, class From, bool add>
void transfer_as(const Transfer& transfer, double factor) {
  const auto run = [scale = static_cast<Wide<To, From>>(transfer.scale * factor)](
                       void* to, const void* from, std::size_t blocks) {
    // Pairs that no built-in policy meets in a hot path are compiled once, to save compile time.
    constexpr bool hot = std::is_same_v<To, From> ||
                         (std::is_same_v<To, float> && sizeof(From) == 2) ||
                         (std::is_same_v<From, float> && sizeof(To) == 2 && !add);
    if constexpr (hot) {
      run_vectorized<TransferLoop<To, From, add>>(to, from, blocks, scale);
    } else {
      run_portable<TransferLoop<To, From, add>>(to, from, blocks, scale);
    }
  };
  const std::size_t rest = transfer.to.count % block_length;
  const std::size_t whole = transfer.to.count - rest;
  if (whole > 0) run(transfer.to.data, transfer.from.data, whole / block_length);
  if (rest == 0) return;
  std::array<To, block_length> to{};
  std::array<From, block_length> from{};
  void* tail = transfer.to.slice(whole, rest).data;
  std::memcpy(from.data(), transfer.from.slice(whole, rest).data, rest * sizeof(From));
  if constexpr (add) std::memcpy(to.data(), tail, rest * sizeof(To));
  run(to.data(), from.data(), 1);
  std::memcpy(tail, to.data(), rest * sizeof(To));
}

/// With `as_bf16`, the terms and the result of an fp32 sum are rounded to bf16.
template <class T, bool as_bf16 = false>
struct SumLoop {
  GRADSYNC_HOST_INLINE static T narrowed(T value) {
    if constexpr (as_bf16) return same_bits<float>(rounded_to_bf16(value) & 0xffff0000U);
    return value;
  }

  GRADSYNC_HOST_INLINE static void run(SumOperands operands, std::size_t count, Wide<T> scale) {
    // Many sources share the room in the cache that two would take.
    const std::size_t reach = 2 * lead<T> / std::clamp<std::size_t>(operands.source_count, 2, 16);
    std::size_t first = 0;
    for (; first + block_length <= count; first += block_length) {
      block<block_length>(operands, first, std::min(first + reach, count - block_length), scale);
    }
    for (; first < count; ++first) block<1>(operands, first, first, scale);
  }

  // All sources are read before any target is written, so a target may be a source.
  template <std::size_t length>
  GRADSYNC_HOST_INLINE static void block(const SumOperands& operands, std::size_t first,
                                         std::size_t ahead, Wide<T> scale) {
    if constexpr (std::is_same_v<T, BFloat16> && length > 1 &&
                  std::endian::native == std::endian::little) {
      return pairs_of_bf16(operands, first, ahead, scale);
    }
    using W = Wide<T>;
    W sum[length];  // NOLINT(modernize-avoid-c-arrays): std::array's members may not inline here
    const void* from = operands.source(0);
    prefetch<T, length>(from, ahead);
    for (std::size_t k = 0; k < length; ++k)
      sum[k] = convert<W>(narrowed(load_at<T>(from, first + k)));
    for (std::size_t s = 1; s < operands.source_count; ++s) {
      from = operands.source(s);
      prefetch<T, length>(from, ahead);
      for (std::size_t k = 0; k < length; ++k)
        sum[k] += convert<W>(narrowed(load_at<T>(from, first + k)));
    }
    T result[length];  // NOLINT(modernize-avoid-c-arrays)
    for (std::size_t k = 0; k < length; ++k)
      store_at(result, k, narrowed(scaled<T>(sum[k], scale)));
    for (void* to : operands.targets) {
      GRADSYNC_INDEPENDENT
      for (std::size_t k = 0; k < length; ++k) store_at(to, first + k, load_at<T>(result, k));
    }
  }

  // Two bf16 values in one word widen with a shift and a mask, where single ones need shuffles.
  GRADSYNC_HOST_INLINE static void pairs_of_bf16(const SumOperands& operands, std::size_t first,
                                                 std::size_t ahead, Wide<T> scale) {
    constexpr std::size_t pairs = block_length / 2;
    constexpr std::uint32_t upper = 0xffff0000U;
    float low[pairs];   // NOLINT(modernize-avoid-c-arrays)
    float high[pairs];  // NOLINT(modernize-avoid-c-arrays)
    const void* from = operands.source(0);
    prefetch<T, block_length>(from, ahead);
    for (std::size_t k = 0; k < pairs; ++k) {
      const auto pair = load_at<std::uint32_t>(from, (first / 2) + k);
      low[k] = same_bits<float>(pair << 16U);
      high[k] = same_bits<float>(pair & upper);
    }
    for (std::size_t s = 1; s < operands.source_count; ++s) {
      from = operands.source(s);
      prefetch<T, block_length>(from, ahead);
      for (std::size_t k = 0; k < pairs; ++k) {
        const auto pair = load_at<std::uint32_t>(from, (first / 2) + k);
        low[k] += same_bits<float>(pair << 16U);
        high[k] += same_bits<float>(pair & upper);
      }
    }
    std::uint32_t result[pairs];  // NOLINT(modernize-avoid-c-arrays)
    for (std::size_t k = 0; k < pairs; ++k) {
      result[k] = (rounded_to_bf16(low[k] * static_cast<float>(scale)) >> 16U) |
                  (rounded_to_bf16(high[k] * static_cast<float>(scale)) & upper);
    }
    for (void* to : operands.targets) {
      GRADSYNC_INDEPENDENT
      for (std::size_t k = 0; k < pairs; ++k) store_at(to, (first / 2) + k, result[k]);
    }
  }
};

/// `SumLoop` for two fp32 sources and at most two targets, whose addresses stay in registers.
template <bool refills>
struct PairSumLoop {
  GRADSYNC_HOST_INLINE static void run(SumOperands operands, std::size_t count, float scale) {
    const void* const a = operands.source(0);
    const void* const b = operands.source(1);
    const void* const refill = operands.refill;
    void* const to = operands.targets.front();
    void* const also = operands.targets.back();
    const auto element = [&](std::size_t i) __attribute__((always_inline)) {
      const float sum = scaled<float>(load_at<float>(a, i) + load_at<float>(b, i), scale);
      store_at(to, i, sum);
      store_at(also, i, refills ? load_at<float>(refill, i) : sum);
    };
    std::size_t first = 0;
    for (; first + block_length <= count; first += block_length) {
      if constexpr (!refills) {  // the sources of a refill are in a cache
        const std::size_t ahead = std::min(first + lead<float>, count - block_length);
        prefetch<float, block_length>(a, ahead);
        prefetch<float, block_length>(b, ahead);
      }
      GRADSYNC_INDEPENDENT
      for (std::size_t k = 0; k < block_length; ++k) element(first + k);
    }
    for (; first < count; ++first) element(first);
  }
};

template <class T>
struct SquareLoop {
  /// It asks early for elements past `count`, up to `readable`.
  GRADSYNC_HOST_INLINE static double run(const void* data, std::size_t count,
                                         std::size_t readable) {
    constexpr std::size_t lanes = 16;
    double sums[lanes] = {};  // NOLINT(modernize-avoid-c-arrays)
    std::size_t first = 0;
    for (; first + lanes <= count; first += lanes) {
      prefetch<T, lanes>(data, std::min(first + lead<T>, readable - lanes));
      GRADSYNC_NOT_UNROLLED
      for (std::size_t k = 0; k < lanes; ++k) sums[k] += squared(load_at<T>(data, first + k));
    }
    double total = 0;
    for (; first < count; ++first) total += squared(load_at<T>(data, first));
    for (const double sum : sums) total += sum;
    return total;
  }
};

struct QuantizeLoop {
  GRADSYNC_HOST_INLINE static void run(QuantizedBlock* blocks, float* values, std::size_t count,
                                       Feedback feedback) {
    if (count == 0) return;
    // Each block's scale is worked out a block early, since its divisions take long to arrive.
    Quantizer next = quantizer_of(values);
    for (std::size_t b = 0; b < count; ++b) {
      const std::size_t at = b * QuantizedBlock::size;
      const Quantizer quantizer = next;
      if (b + 1 < count) next = quantizer_of(values + at + QuantizedBlock::size);
      quantize_block(blocks[b], quantizer, values + at,
                     feedback.reaches(b) ? feedback.residual + at : nullptr);
    }
  }
};

struct DequantizeLoop {
  GRADSYNC_HOST_INLINE static void run(float* __restrict values,
                                       const QuantizedBlock* __restrict blocks, std::size_t count,
                                       std::size_t rows) {
    for (std::size_t b = 0; b < count; ++b, values += QuantizedBlock::size) {
      for (std::size_t i = 0; i < QuantizedBlock::size; ++i) values[i] = dequantized(blocks[b], i);
      for (std::size_t row = 1; row < rows; ++row) {
        const QuantizedBlock& block = blocks[(row * count) + b];
        for (std::size_t i = 0; i < QuantizedBlock::size; ++i) values[i] += dequantized(block, i);
      }
    }
  }
};

struct ToHalvesLoop {
  GRADSYNC_HOST_INLINE static void run(HalfBlock* __restrict blocks, const float* __restrict values,
                                       std::size_t count) {
    for (std::size_t b = 0; b < count; ++b, values += HalfBlock::size) {
      std::uint32_t top = 0;
      for (std::size_t i = 0; i < HalfBlock::size; ++i) top = larger_magnitude(top, values[i]);
      const HalfScaler scaler(top);
      blocks[b].scale = scaler.scale;
      for (std::size_t i = 0; i < HalfBlock::size; ++i) {
        store_at(blocks[b].values, i, scaler.encode(values[i]));
      }
    }
  }
};

struct FromHalvesLoop {
  GRADSYNC_HOST_INLINE static void run(float* __restrict values, const HalfBlock* __restrict blocks,
                                       std::size_t count, std::size_t rows, float scale) {
    for (std::size_t b = 0; b < count; ++b, values += HalfBlock::size) {
      float sums[HalfBlock::size] = {};  // NOLINT(modernize-avoid-c-arrays)
      for (std::size_t row = 0; row < rows; ++row) {
        const HalfBlock& block = blocks[(row * count) + b];
        for (std::size_t i = 0; i < HalfBlock::size; ++i) {
          sums[i] += from_half(load_at<Half>(block.values, i), block.scale);
        }
      }
      for (std::size_t i = 0; i < HalfBlock::size; ++i) values[i] = sums[i] * scale;
    }
  }
};

}  // namespace gradsync::detail
