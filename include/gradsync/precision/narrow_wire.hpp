#pragma once

#include <cstddef>
#include <vector>

#include "gradsync/core/wire.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync {
namespace detail {

template <DType dtype>
struct NarrowWire {
  static constexpr WireTraits traits() noexcept {
    return {.name = name_of(dtype), .shardable = true, .needs_slices = true};
  }

  static std::size_t scratch_bytes(const BucketShape& shape) noexcept {
    return (shape.count + received(shape)) * size_of(dtype);
  }

  static void reduce(Exchange& exchange) {
    const BucketShape& shape = exchange.shape();
    const View flat = exchange.scratch(shape.count, dtype);
    if (one_collective_suffices(exchange)) {
      exchange.gather(flat, exchange.local_scale() * exchange.common_scale());
      if (shape.sharded) {
        exchange.reduce_scatter(flat, shape.bounds, 1);
      } else {
        exchange.all_reduce({&flat, 1}, 1);
      }
      exchange.scatter(flat);
      return;
    }
    const View mine = slice_of(flat, shape.bounds, exchange.rank());
    const View rows = exchange.scratch(received(shape), dtype)
                          .slice(0, mine.count * static_cast<std::size_t>(shape.ranks()));
    // The division waits for the fp32 sum: done here, it would push small fp16 values to zero.
    exchange.gather(flat, exchange.local_scale());
    exchange.all_to_all(flat, shape.bounds, rows);
    exchange.device().sum_rows(mine, rows, exchange.common_scale(), exchange.stream());
    if (!shape.sharded) exchange.all_gather(flat, shape.bounds);
    exchange.scatter(flat);
  }

 private:
  // Two ranks make one addition, so NCCL's own sum rounds only once too. bf16 has the range of
  // fp32, so the division can come first.
  static bool one_collective_suffices(const Exchange& exchange) noexcept {
    return dtype == DType::bf16 && exchange.shape().ranks() == 2 &&
           exchange.device().memory() != Memory::host;
  }

  static std::size_t received(const BucketShape& shape) noexcept {
    return shape.longest_slice() * static_cast<std::size_t>(shape.ranks());
  }
};

}  // namespace detail

namespace wire {

/// 16 bits an element. Each slice's owner adds in fp32, so a value is rounded once on the way out
/// and once on the way back, whatever the number of ranks.
struct Bf16 : detail::NarrowWire<DType::bf16> {};

/// Like `Bf16`, with 3 more bits of precision. Blocks of 64 values share a scale that brings them
/// into fp16's range, so any fp32 gradient fits.
class Fp16 {
 public:
  static constexpr WireTraits traits() noexcept {
    WireTraits traits = Unscaled::traits();
    traits.alignment = detail::HalfBlock::size;
    return traits;
  }

  static std::size_t scratch_bytes(const BucketShape& shape) noexcept {
    if (shape.dtype == DType::f16) return Unscaled::scratch_bytes(shape);
    return (shape.count * sizeof(float)) + encoded(shape.count) + received(shape);
  }

  static void reduce(Exchange& exchange) {
    const BucketShape& shape = exchange.shape();
    if (shape.dtype == DType::f16) return Unscaled::reduce(exchange);
    detail::BlockKernels& kernels = detail::block_kernels_of(exchange.device(), "fp16");
    const Stream stream = exchange.stream();
    // Not a member, since `reduce` is static. It allocates in the first step only.
    thread_local std::vector<std::size_t> byte_bounds;
    byte_bounds.clear();
    for (const std::size_t bound : shape.bounds) byte_bounds.push_back(encoded(bound));

    const View values = exchange.scratch(shape.count, DType::f32);
    const View blocks = exchange.scratch(encoded(shape.count), DType::u8);
    const View my_values = slice_of(values, shape.bounds, exchange.rank());
    const View my_blocks = slice_of(blocks, byte_bounds, exchange.rank());
    const View rows = exchange.scratch(received(shape), DType::u8)
                          .slice(0, my_blocks.count * static_cast<std::size_t>(shape.ranks()));

    exchange.gather(values, exchange.local_scale());
    kernels.to_halves(blocks, values, stream);
    exchange.all_to_all(blocks, byte_bounds, rows);
    kernels.from_halves(my_values, rows, exchange.common_scale(), stream);
    if (!shape.sharded) {
      kernels.to_halves(my_blocks, my_values, stream);
      exchange.all_gather(blocks, byte_bounds);
      kernels.from_halves(values, blocks, 1, stream);
    }
    exchange.scatter(values);
  }

 private:
  /// For gradients that are fp16 already.
  using Unscaled = detail::NarrowWire<DType::f16>;

  static constexpr std::size_t encoded(std::size_t count) noexcept {
    return count / detail::HalfBlock::size * sizeof(detail::HalfBlock);
  }
  static std::size_t received(const BucketShape& shape) noexcept {
    return encoded(shape.longest_slice()) * static_cast<std::size_t>(shape.ranks());
  }
};

static_assert(Wire<Bf16> && Wire<Fp16>);

}  // namespace wire
}  // namespace gradsync
