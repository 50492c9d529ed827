#pragma once

// The fp16 wire's loops with x86's own conversions, which compilers do not use by themselves. They
// round as `Half` does. Assembly, because <immintrin.h> would slow every user's build.

#ifdef __x86_64__

#include <cpuid.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "gradsync/device/element.hpp"
#include "gradsync/device/host/dispatch.hpp"

#define GRADSYNC_F16C __attribute__((target("avx2,f16c"))) GRADSYNC_LOOP

namespace gradsync::detail {

inline bool has_f16c() noexcept {
  static const bool has = [] {
    unsigned ignored = 0;
    unsigned features = 0;
    return best_isa() != Isa::portable &&
           __get_cpuid(1, &ignored, &ignored, &features, &ignored) != 0 &&
           (features & bit_F16C) != 0;
  }();
  return has;
}

using EightFloats = float __attribute__((vector_size(32)));
using EightHalves = std::uint16_t __attribute__((vector_size(16)));

GRADSYNC_F16C inline void to_halves_f16c(HalfBlock* blocks, const float* values,
                                         std::size_t count) {
  for (std::size_t b = 0; b < count; ++b, values += HalfBlock::size) {
    std::uint32_t top = 0;
    for (std::size_t i = 0; i < HalfBlock::size; ++i) top = larger_magnitude(top, values[i]);
    const HalfScaler scaler(top);
    blocks[b].scale = scaler.scale;
    GRADSYNC_UNROLLED
    for (std::size_t i = 0; i < HalfBlock::size; i += 8) {
      EightFloats wide;
      EightHalves narrow;
      std::memcpy(&wide, values + i, sizeof(wide));
      asm("vcvtps2ph $0, %1, %0" : "=x"(narrow) : "x"(wide * scaler.inverse));
      std::memcpy(static_cast<void*>(&blocks[b].values[i]), &narrow, sizeof(narrow));
    }
  }
}

GRADSYNC_F16C inline void from_halves_f16c(float* values, const HalfBlock* blocks,
                                           std::size_t count, std::size_t rows, float scale) {
  constexpr std::size_t vectors = HalfBlock::size / 8;
  for (std::size_t b = 0; b < count; ++b, values += HalfBlock::size) {
    EightFloats sums[vectors];  // NOLINT(modernize-avoid-c-arrays): std::array drops the attribute
    GRADSYNC_UNROLLED
    for (std::size_t v = 0; v < vectors; ++v) sums[v] = EightFloats{};
    for (std::size_t row = 0; row < rows; ++row) {
      const HalfBlock& block = blocks[(row * count) + b];
      GRADSYNC_UNROLLED
      for (std::size_t v = 0; v < vectors; ++v) {
        EightHalves narrow;
        EightFloats wide;
        std::memcpy(&narrow, &block.values[8 * v], sizeof(narrow));
        asm("vcvtph2ps %1, %0" : "=x"(wide) : "x"(narrow));
        sums[v] += wide * block.scale;
      }
    }
    GRADSYNC_UNROLLED
    for (std::size_t v = 0; v < vectors; ++v) {
      const EightFloats result = sums[v] * scale;
      std::memcpy(values + (8 * v), &result, sizeof(result));
    }
  }
}

}  // namespace gradsync::detail

#endif
