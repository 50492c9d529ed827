#pragma once

#include <cstdint>
#include <cstring>

// Marks code that is inlined into both the host loops and the CUDA kernels.
#ifdef __CUDACC__
#define GRADSYNC_ELEMENT __host__ __device__ __forceinline__
#else
#define GRADSYNC_ELEMENT __attribute__((always_inline)) inline
#endif

namespace gradsync {
namespace detail {

template <class To, class From>
GRADSYNC_ELEMENT To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// A choice made with masks, which compilers vectorise where they would not a branch.
GRADSYNC_ELEMENT std::uint32_t choose(bool first, std::uint32_t a, std::uint32_t b) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(first);
  return (a & mask) | (b & ~mask);
}

/// The nearest bfloat16, in the upper half of the result.
GRADSYNC_ELEMENT std::uint32_t rounded_to_bf16(float value) {
  const auto all = same_bits<std::uint32_t>(value);
  const bool nan = static_cast<std::int32_t>(all & 0x7fffffffU) > 0x7f800000;  // signed is faster
  return choose(nan, 0x7fc00000U, all + 0x7fffU + ((all >> 16U) & 1U));
}

}  // namespace detail

/// An IEEE binary16 value, laid out like CUDA's `__half`. Conversion rounds to nearest even.
struct Half {
  std::uint16_t bits;

  Half() = default;

  GRADSYNC_ELEMENT explicit Half(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    using detail::choose;
    using detail::same_bits;
    const auto all = same_bits<std::uint32_t>(value);
    const std::uint32_t size = all & 0x7fffffffU;
    // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
    const auto tiny = same_bits<std::uint32_t>(same_bits<float>(size) + 0.5F) - 0x3f000000U;
    const std::uint32_t normal = (size - 0x38000000U + 0xfffU + ((size >> 13U) & 1U)) >> 13U;
    const std::uint32_t huge = choose(size > 0x7f800000U, 0x7e00U, 0x7c00U);
    const std::uint32_t body =
        choose(size >= 0x47800000U, huge, choose(size < 0x38800000U, tiny, normal));
    bits = static_cast<std::uint16_t>(body | ((all >> 16U) & 0x8000U));
#endif
  }

  GRADSYNC_ELEMENT explicit operator float() const {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    using detail::choose;
    using detail::same_bits;
    const std::uint32_t size = bits & 0x7fffU;
    const auto tiny = same_bits<std::uint32_t>(same_bits<float>(size + 0x3f000000U) - 0.5F);
    const std::uint32_t normal = (size << 13U) + choose(size >= 0x7c00U, 0x70000000U, 0x38000000U);
    return same_bits<float>(choose(size < 0x400U, tiny, normal) | ((bits & 0x8000U) << 16U));
#endif
  }
};

/// A bfloat16 value, laid out like CUDA's `__nv_bfloat16`. Conversion rounds to nearest even.
struct BFloat16 {
  std::uint16_t bits;

  BFloat16() = default;

  GRADSYNC_ELEMENT explicit BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    bits = static_cast<std::uint16_t>(detail::rounded_to_bf16(value) >> 16U);
#endif
  }

  GRADSYNC_ELEMENT explicit operator float() const {
    return detail::same_bits<float>(static_cast<std::uint32_t>(bits) << 16U);
  }
};

}  // namespace gradsync
