#pragma once

#include <cstddef>
#include <cstdint>

#include "gradsync/core/float16.hpp"
#include "gradsync/core/view.hpp"

namespace gradsync::detail {

/// 64 values on the fp16 wire: element `i` is `scale * values[i]`. The scale is a power of two.
struct HalfBlock {
  static constexpr std::size_t size = 64;
  float scale;
  Half values[size];  // NOLINT(modernize-avoid-c-arrays): used in CUDA kernels
};

/// How an fp32 sum rounds, so that it has the bits that a 16-bit wire would give.
enum class Rounding : std::uint8_t {
  none,
  bf16,         ///< The terms and the result.
  half_terms,   ///< The terms, as `HalfBlock`s from the first element on.
  half_blocks,  ///< The result too.
};
/// What the wire with this rounding makes of so many bytes of fp32.
constexpr std::size_t bytes_on_wire(std::size_t bytes, Rounding rounding) noexcept {
  if (rounding == Rounding::none) return bytes;
  if (rounding == Rounding::bf16) return bytes / 2;
  return bytes / sizeof(float) * sizeof(HalfBlock) / HalfBlock::size;
}

/// The most terms that a sum with rounding may have.
inline constexpr std::size_t most_rounded_sources = 64;

/// What earlier steps left unsent, with one element for each value that is being quantised.
struct Feedback {
  const float* residual = nullptr;
  /// The blocks in `[skip_begin, skip_end)` get none.
  std::size_t skip_begin = 0;
  std::size_t skip_end = 0;

  [[nodiscard]] GRADSYNC_ELEMENT bool reaches(std::size_t block) const {
    return residual != nullptr && (block < skip_begin || block >= skip_end);
  }
};

/// A device's kernels for the built-in block wires. `values` is fp32, in whole blocks.
class BlockKernels {
 public:
  /// `Device::quantize` of the values plus their feedback. See `Quantizer::feed_back`.
  virtual void quantize_with(View blocks, View values, Feedback feedback, Stream stream) = 0;
  /// Encodes `values` as `HalfBlock`s.
  virtual void to_halves(View blocks, ConstView values, Stream stream) = 0;
  /// `values = scale * (row 0 + row 1 + ...)`, for rows of `HalfBlock`s.
  virtual void from_halves(View values, ConstView blocks, double scale, Stream stream) = 0;

 protected:
  ~BlockKernels() = default;
};

}  // namespace gradsync::detail
