#pragma once

// The host's loops. Each works through whole blocks of a constant length, which compilers turn into
// vector code, and pads the last one. Blocks go through memcpy, so pointers need no alignment.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>
#include <type_traits>

#include "gradsync/device/element.hpp"
#include "gradsync/device/host/copy.hpp"
#include "gradsync/device/host/dispatch.hpp"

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

/// Runs one transfer, with its scale multiplied by `factor`.
inline void run_transfer(const Transfer& transfer, double factor = 1) {
  const auto& [to, from, scale, add] = transfer;
  if (to.count == 0) return;
  if (from.data == nullptr) {
    if (!add) std::memset(to.data, 0, to.bytes());
  } else if (!add && to.dtype == from.dtype && scale * factor == 1) {
    if (to.data != from.data) copy_bytes(to.data, from.data, to.bytes());
  } else {
    visit_floating(to.dtype, [&]<class To>(To) {
      visit_floating(transfer.from.dtype, [&]<class From>(From) {
        transfer.add ? transfer_as<To, From, true>(transfer, factor)
                     : transfer_as<To, From, false>(transfer, factor);
      });
    });
  }
}

/// The operands of a sum: arrays of `count` elements, either listed or `stride` bytes apart.
struct SumOperands {
  std::span<void* const> targets;
  const void* const* sources = nullptr;
  std::size_t source_count = 0;
  std::size_t stride = 0;  ///< If not 0, source `k` is that many bytes times `k` past the first.

  [[nodiscard]] GRADSYNC_HOST_INLINE const void* source(std::size_t k) const noexcept {
    return stride == 0 ? sources[k] : static_cast<const std::byte*>(sources[0]) + (k * stride);
  }
};

template <class T>
struct SumLoop {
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
    using W = Wide<T>;
    W sum[length];  // NOLINT(modernize-avoid-c-arrays): std::array's members may not inline here
    const void* from = operands.source(0);
    prefetch<T, length>(from, ahead);
    for (std::size_t k = 0; k < length; ++k) sum[k] = convert<W>(load_at<T>(from, first + k));
    for (std::size_t s = 1; s < operands.source_count; ++s) {
      from = operands.source(s);
      prefetch<T, length>(from, ahead);
      for (std::size_t k = 0; k < length; ++k) sum[k] += convert<W>(load_at<T>(from, first + k));
    }
    T result[length];  // NOLINT(modernize-avoid-c-arrays)
    for (std::size_t k = 0; k < length; ++k) store_at(result, k, scaled<T>(sum[k], scale));
    for (void* to : operands.targets) {
      GRADSYNC_INDEPENDENT
      for (std::size_t k = 0; k < length; ++k) store_at(to, first + k, load_at<T>(result, k));
    }
  }
};

/// Each target becomes `scale * (source 0 + source 1 + ...)`, added in that order and rounded once.
/// Every host backend sums with this, so that their results are equal bit for bit.
inline void sum_into(const SumOperands& operands, std::size_t count, DType dtype, double scale) {
  visit_floating(dtype, [&]<class T>(T) {
    run_vectorized<SumLoop<T>>(operands, count, static_cast<Wide<T>>(scale));
  });
}

template <class T>
struct SquareLoop {
  GRADSYNC_HOST_INLINE static double run(const void* data, std::size_t count) {
    constexpr std::size_t lanes = 16;
    double sums[lanes] = {};  // NOLINT(modernize-avoid-c-arrays)
    std::size_t first = 0;
    for (; first + lanes <= count; first += lanes) {
      for (std::size_t k = 0; k < lanes; ++k) sums[k] += squared(load_at<T>(data, first + k));
    }
    double total = 0;
    for (; first < count; ++first) total += squared(load_at<T>(data, first));
    for (const double sum : sums) total += sum;
    return total;
  }
};

/// Scales a view in place and returns its sum of squares, a cache-sized part at a time, so that
/// memory is crossed once.
inline double scale_and_square(View view, double scale) {
  constexpr std::size_t part_length = 4096;
  double total = 0;
  for (std::size_t first = 0; first < view.count; first += part_length) {
    const View part = view.slice(first, std::min(part_length, view.count - first));
    run_transfer({part, part, scale});
    total += visit_floating(view.dtype, [&]<class T>(T) {
      return run_vectorized<SquareLoop<T>>(static_cast<const void*>(part.data), part.count);
    });
  }
  return total;
}

struct QuantizeLoop {
  GRADSYNC_HOST_INLINE static void run(QuantizedBlock* blocks, float* values, std::size_t count) {
    for (std::size_t b = 0; b < count; ++b) {
      quantize_block(blocks[b], values + (b * QuantizedBlock::size));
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

}  // namespace gradsync::detail
