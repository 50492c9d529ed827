#pragma once

// Each operation on an element, written once for the host loops and the CUDA kernels.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "gradsync/core/device.hpp"
#include "gradsync/core/float16.hpp"

namespace gradsync::detail {

/// The type in which arithmetic on these element types is done.
template <class... Elements>
using Wide = std::conditional_t<(std::is_same_v<Elements, double> || ...), double, float>;

template <class To, class From>
GRADSYNC_ELEMENT To convert(From value) {
  if constexpr (std::is_arithmetic_v<To> && std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
    return static_cast<To>(static_cast<float>(value));
  }
}

/// `scale * from`, rounded once to `To`.
template <class To, class From>
GRADSYNC_ELEMENT To scaled(From from, Wide<To, From> scale) {
  return convert<To>(convert<Wide<To, From>>(from) * scale);
}

/// `to + scale * from`, rounded to `To`.
template <class To, class From>
GRADSYNC_ELEMENT To scaled_added(To to, From from, Wide<To, From> scale) {
  using W = Wide<To, From>;
  const W term = convert<W>(from) * scale;
  return convert<To>(convert<W>(to) + term);
}

/// The square, in fp64. A sum of these is finite exactly when the elements are, short of 1e154.
template <class T>
GRADSYNC_ELEMENT double squared(T value) {
  const auto wide = convert<double>(value);
  return wide * wide;
}

/// By its bits, so that the answer survives a user's -ffast-math.
GRADSYNC_ELEMENT bool is_finite(double value) {
  constexpr std::uint64_t exponent = 0x7ff0000000000000U;
  return (same_bits<std::uint64_t>(value) & exponent) != exponent;
}

/// Whether a gate lets transfers through. If so, `factor` is what it multiplies their scales by.
GRADSYNC_ELEMENT bool gate_is_open(Gate gate, double& factor) {
  factor = 1;
  if (gate.squared_norm == nullptr) return true;
  if (!is_finite(*gate.squared_norm)) return false;
  if (gate.max_norm <= 0) return true;
  const double norm = sqrt(*gate.squared_norm);
  if (norm <= gate.max_norm) return false;
  factor = gate.max_norm / norm;
  return true;
}

/// `a * b`, which nvcc may not fuse with an addition, so that a GPU rounds as the source says.
GRADSYNC_ELEMENT float product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// Magnitudes order like their bits, with infinities and NaNs on top.
GRADSYNC_ELEMENT std::uint32_t larger_magnitude(std::uint32_t top, float value) {
  const std::uint32_t size = same_bits<std::uint32_t>(value) & 0x7fffffffU;
  return size > top ? size : top;
}

/// Encodes the values of one block.
struct Quantizer {
  /// `top` has the bits of the block's largest magnitude.
  GRADSYNC_ELEMENT explicit Quantizer(std::uint32_t top) {
    if (top >= 0x7f800000U || top == 0) {
      scale = same_bits<float>(top == 0 ? 0U : 0x7fc00000U);
      return;
    }
    // Below 2^-119 the inverse scale would overflow, so such a block uses only its smaller codes.
    top = top < 0x04000000U ? 0x04000000U : top;
    scale = same_bits<float>(top) / 127.0F;
    inverse = 127.0F / same_bits<float>(top);
    largest_residual = top - (6U << 23U);
    largest_feedback = same_bits<std::uint32_t>(scale * 0.5F);
  }

  /// If not, the codes are zeros and the values stay.
  [[nodiscard]] GRADSYNC_ELEMENT bool has_codes() const { return inverse != 0; }

  /// Adds to `value` up to half a code of the error that earlier steps left in its place, and
  /// returns the rest, which waits. An error of more than 1/64 of the block's largest value comes
  /// from a far larger gradient, and is dropped: clipping would not catch it. A block without codes
  /// sends nothing, so it keeps all.
  [[nodiscard]] GRADSYNC_ELEMENT float feed_back(float& value, float residual) const {
    auto bits = same_bits<std::uint32_t>(residual);
    // Signed, since x86 has no unsigned comparison of vectors.
    const auto largest = static_cast<std::int32_t>(largest_residual);
    bits = choose(static_cast<std::int32_t>(bits & 0x7fffffffU) > largest, 0, bits);
    const std::uint32_t size = bits & 0x7fffffffU;
    const auto now =
        same_bits<float>((bits ^ size) | (size < largest_feedback ? size : largest_feedback));
    value += now;
    return same_bits<float>(bits) - now;
  }

  /// Leaves the rounding error in `value`, which feedback may have taken past the largest code.
  GRADSYNC_ELEMENT std::int8_t encode(float& value) const {
    const auto half =
        same_bits<float>((same_bits<std::uint32_t>(value) & 0x80000000U) | 0x3f000000U);
    auto code = static_cast<std::int32_t>(product(value, inverse) + half);
    code = code > 127 ? 127 : code;
    code = code < -127 ? -127 : code;
    value -= product(static_cast<float>(code), scale);
    return static_cast<std::int8_t>(code);
  }

  float scale;
  float inverse = 0;
  std::uint32_t largest_residual = 0x7fffffffU;  ///< As bits, like the next.
  std::uint32_t largest_feedback = 0x7fffffffU;
};

GRADSYNC_ELEMENT Quantizer quantizer_of(const float* values) {
  std::uint32_t top = 0;
  for (std::size_t i = 0; i < QuantizedBlock::size; ++i) top = larger_magnitude(top, values[i]);
  return Quantizer(top);
}

/// Encodes one block, and leaves the rounding error in `values`. `residual` may be null.
GRADSYNC_ELEMENT void quantize_block(QuantizedBlock& __restrict block, Quantizer quantizer,
                                     float* __restrict values, const float* __restrict residual) {
  block.scale = quantizer.scale;
  float waiting[QuantizedBlock::size];  // NOLINT(modernize-avoid-c-arrays): used in CUDA kernels
  if (residual != nullptr) {
    for (std::size_t i = 0; i < QuantizedBlock::size; ++i)
      waiting[i] = quantizer.feed_back(values[i], residual[i]);
  }
  if (!quantizer.has_codes()) {
    for (std::int8_t& code : block.codes) code = 0;
    return;
  }
  for (std::size_t i = 0; i < QuantizedBlock::size; ++i)
    block.codes[i] = quantizer.encode(values[i]);
  if (residual == nullptr) return;
  for (std::size_t i = 0; i < QuantizedBlock::size; ++i) values[i] += waiting[i];
}

/// Element `i` of a block.
GRADSYNC_ELEMENT float dequantized(const QuantizedBlock& block, std::size_t i) {
  return product(block.scale, static_cast<float>(block.codes[i]));
}

/// Scales one block by a power of two, so that its largest value is in [2^14, 2^15).
struct HalfScaler {
  /// `top` has the bits of the block's largest magnitude. Infinities and NaNs stay what they are.
  GRADSYNC_ELEMENT explicit HalfScaler(std::uint32_t top)
      : scale(same_bits<float>(exponent_of(top) << 23U)),
        inverse(same_bits<float>((254 - exponent_of(top)) << 23U)) {}

  [[nodiscard]] GRADSYNC_ELEMENT Half encode(float value) const { return Half(value * inverse); }

  /// The scale's, with its bias. It stays a normal number.
  static GRADSYNC_ELEMENT std::uint32_t exponent_of(std::uint32_t top) {
    return (top >> 23U) > 14 ? (top >> 23U) - 14 : 1;
  }

  float scale;
  float inverse;
};

GRADSYNC_ELEMENT float from_half(Half value, float scale) {
  return product(scale, static_cast<float>(value));
}

/// Calls `visit(T{})` with the C++ type of a floating-point dtype.
template <class Visit>
decltype(auto) visit_floating(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::f64: return visit(double{});
    case DType::f16: return visit(Half{});
    case DType::bf16: return visit(BFloat16{});
    default: return visit(float{});
  }
}

}  // namespace gradsync::detail
