#pragma once

// The 16-bit wires in one pass, for a rank that can read every rank's fp32 gradient. They round
// where the wires do, so the bits are the same.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "gradsync/device/host/f16c.hpp"
#include "gradsync/device/host/loops.hpp"

namespace gradsync::detail {

inline void encode_halves(HalfBlock* blocks, const float* values, std::size_t count) {
#ifdef __x86_64__
  if (has_f16c()) return to_halves_f16c(blocks, values, count);
#endif
  run_portable<ToHalvesLoop>(blocks, values, count);
}

inline void decode_halves(float* values, const HalfBlock* blocks, std::size_t count,
                          std::size_t rows, float scale) {
#ifdef __x86_64__
  if (has_f16c()) return from_halves_f16c(values, blocks, count, rows, scale);
#endif
  run_portable<FromHalvesLoop>(values, blocks, count, rows, scale);
}

/// `twice` rounds the sum too, as sending it back does.
inline void sum_as_half_blocks(const SumOperands& operands, std::size_t count, float scale,
                               bool twice) {
  constexpr std::size_t length = 2 * HalfBlock::size;
  constexpr std::size_t blocks = length / HalfBlock::size;
  std::array<HalfBlock, blocks * most_rounded_sources> rows;
  alignas(64) std::array<float, length> values;
  for (std::size_t first = 0; first < count; first += length) {
    const std::size_t bytes = std::min(length, count - first) * sizeof(float);
    for (std::size_t s = 0; s < operands.source_count; ++s) {
      const float* from = static_cast<const float*>(operands.source(s)) + first;
      if (first + lead<float> + length <= count) prefetch<float, length>(from, lead<float>);
      if (bytes < sizeof(values)) {
        values.fill(0);
        from = static_cast<const float*>(std::memcpy(values.data(), from, bytes));
      }
      encode_halves(&rows[s * blocks], from, blocks);
    }
    decode_halves(values.data(), rows.data(), blocks, operands.source_count, scale);
    if (twice) {
      encode_halves(rows.data(), values.data(), blocks);
      decode_halves(values.data(), rows.data(), blocks, 1, 1);
    }
    for (void* to : operands.targets) std::memcpy(static_cast<float*>(to) + first, &values, bytes);
  }
}

}  // namespace gradsync::detail
