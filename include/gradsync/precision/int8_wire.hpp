#pragma once

#include <cstddef>
#include <vector>

#include "gradsync/core/wire.hpp"
#include "gradsync/device/gated_feedback.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::wire {

/// 8.5 bits an element: blocks of 64 codes with an fp32 scale. What rounding loses, on the way out
/// and on the way back, is added to the next step (error feedback), so that it does not build up.
/// An error that would swamp the next gradient, as that of a spike would, is dropped.
class Int8 {
 public:
  static constexpr WireTraits traits() noexcept {
    return {.name = "int8",
            .shardable = true,
            .needs_slices = true,
            .error_feedback = true,
            .alignment = QuantizedBlock::size};
  }

  static std::size_t scratch_bytes(const BucketShape& shape) noexcept {
    const std::size_t slice = shape.longest_slice();
    return (((2 * shape.count) + slice) * sizeof(float)) + encoded(shape.count) +
           (encoded(slice) * static_cast<std::size_t>(shape.ranks())) +
           (detail::GatedFeedback::cell_count * sizeof(double));
  }

  void reduce(Exchange& exchange) {
    exchange.in_parts([this](Exchange& part) { reduce_part(part); });
  }

 private:
  void reduce_part(Exchange& exchange) {
    const BucketShape& shape = exchange.shape();
    const auto ranks = static_cast<std::size_t>(shape.ranks());
    Device& device = exchange.device();
    const Stream stream = exchange.stream();
    byte_bounds_.resize(shape.bounds.size());
    for (std::size_t r = 0; r <= ranks; ++r) byte_bounds_[r] = encoded(shape.bounds[r]);

    const View values = exchange.scratch(shape.count, DType::f32);
    const View blocks = exchange.scratch(encoded(shape.count), DType::u8);
    const View my_values = slice_of(values, shape.bounds, exchange.rank());
    const View my_blocks = slice_of(blocks, byte_bounds_, exchange.rank());
    const View rows = exchange.scratch(encoded(shape.longest_slice()) * ranks, DType::u8)
                          .slice(0, my_blocks.count * ranks);

    const View residual = exchange.scratch(shape.count, DType::f32);
    const auto me = static_cast<std::size_t>(exchange.rank());
    const FeedbackQuantizer quantizer{
        device, exchange.scratch(detail::GatedFeedback::cell_count, DType::f64), stream};

    exchange.gather(values, exchange.local_scale() * exchange.common_scale());
    exchange.read_residual(residual);
    if (shape.sharded) {
      quantizer.run(blocks, values, residual);
      exchange.all_to_all(blocks, byte_bounds_, rows);
      exchange.keep_residual(values);
      device.dequantize(my_values, rows, stream);
    } else {
      // The ranks' residuals are summed, so the owner can carry the second rounding in its own.
      // That one is as large as the sum's rounding, so it is added to the sum and judged by it.
      const View sum =
          exchange.scratch(shape.longest_slice(), DType::f32).slice(0, my_values.count);
      quantizer.run(blocks, values, residual, shape.bounds[me], shape.bounds[me + 1]);
      exchange.all_to_all(blocks, byte_bounds_, rows);
      device.dequantize(sum, rows, stream);
      device.transfer({my_values, sum, 1, true}, stream);  // to what its own rounding has left
      quantizer.run(my_blocks, my_values, slice_of(residual, shape.bounds, exchange.rank()));
      exchange.keep_residual(values);
      exchange.all_gather(blocks, byte_bounds_);
      device.dequantize(values, blocks, stream);
    }
    exchange.scatter(values);
  }

  struct FeedbackQuantizer {
    Device& device;
    View cells;
    Stream stream;

    /// Encodes the values plus their residual, which `[skip_begin, skip_end)` does not get.
    void run(View blocks, View values, View residual, std::size_t skip_begin = 0,
             std::size_t skip_end = 0) const {
      constexpr std::size_t size = QuantizedBlock::size;
      if (detail::BlockKernels* kernels = detail::block_kernels_of(device)) {
        kernels->quantize_with(blocks, values,
                               {residual.as<float>().data(), skip_begin / size, skip_end / size},
                               stream);
      } else {
        detail::GatedFeedback(device, cells, stream)
            .quantize(blocks, values, residual, skip_begin, skip_end);
      }
    }
  };

  static constexpr std::size_t encoded(std::size_t count) noexcept {
    return count / QuantizedBlock::size * sizeof(QuantizedBlock);
  }

  std::vector<std::size_t> byte_bounds_;
};

static_assert(Wire<Int8>);

}  // namespace gradsync::wire
