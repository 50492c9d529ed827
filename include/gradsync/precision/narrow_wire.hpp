#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "gradsync/core/wire.hpp"
#include "gradsync/device/host/device.hpp"
#include "gradsync/precision/plain_wire.hpp"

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
    if (dtype == DType::bf16 && exchange.sum_in_place(Rounding::bf16)) return;
    exchange.in_parts(reduce_part);
  }

 private:
  static void reduce_part(Exchange& exchange) {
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
/// into fp16's range, so any fp32 gradient fits. On a GPU device of the user's, which has no kernel
/// for that, gradients travel in their own type.
class Fp16 {
 public:
  static constexpr WireTraits traits() noexcept {
    WireTraits traits = Unscaled::traits();
    traits.alignment = detail::HalfBlock::size;
    return traits;
  }

  static std::size_t scratch_bytes(const BucketShape& shape) noexcept {
    if (shape.dtype == DType::f16) return Unscaled::scratch_bytes(shape);
    const Slices slices(shape);
    return std::max((slices.count * sizeof(float)) + encoded(slices.count) + slices.received,
                    Bf16::scratch_bytes(shape));
  }

  static void reduce(Exchange& exchange) {
    const BucketShape& shape = exchange.shape();
    if (shape.dtype == DType::f16) return Unscaled::reduce(exchange);
    if (detail::block_kernels_of(exchange.device()) != nullptr) {
      // Parts of another alignment could need more padding than `scratch_bytes` allows for.
      if (!Slices(shape).aligned) return reduce_blocks(exchange);
      using detail::Rounding;
      const bool in_blocks = std::ranges::all_of(
          shape.segments, [](const Segment& segment) { return segment.position % block == 0; });
      const Rounding rounding = shape.sharded ? Rounding::half_terms : Rounding::half_blocks;
      if (!in_blocks || !exchange.sum_in_place(rounding)) exchange.in_parts(reduce_blocks);
      return;
    }
    // Plain fp16 would flush small values. `scratch_bytes` covers both of these.
    shape.dtype == DType::bf16 ? Bf16::reduce(exchange) : Plain::reduce(exchange);
  }

 private:
  /// For gradients that are fp16 already.
  using Unscaled = detail::NarrowWire<DType::f16>;
  static constexpr std::size_t block = detail::HalfBlock::size;

  /// A wire that wraps this one may have a smaller alignment. The bucket is then padded, and cut
  /// into equal slices of whole blocks.
  struct Slices {
    explicit Slices(const BucketShape& shape) noexcept
        : aligned(
              std::ranges::all_of(shape.bounds, [](std::size_t at) { return at % block == 0; })) {
      const auto ranks = static_cast<std::size_t>(shape.ranks());
      longest = aligned ? shape.longest_slice()
                        : (shape.count + (ranks * block) - 1) / (ranks * block) * block;
      count = aligned ? shape.count : longest * ranks;
      received = encoded(longest) * ranks;
    }

    bool aligned;
    std::size_t longest;
    std::size_t count;
    std::size_t received;  ///< The most bytes that a rank gets.
  };

  static constexpr std::size_t encoded(std::size_t count) noexcept {
    return count / block * sizeof(detail::HalfBlock);
  }

  static void reduce_blocks(Exchange& exchange) {
    detail::BlockKernels& kernels = *detail::block_kernels_of(exchange.device());
    const BucketShape& shape = exchange.shape();
    const Stream stream = exchange.stream();
    const Slices slices(shape);
    const auto bound = [&](std::size_t rank) {
      return slices.aligned ? shape.bounds[rank] : rank * slices.longest;
    };
    // Not a member, since `reduce` is static. Many ranks allocate once on each thread.
    std::array<std::size_t, 257> few{};
    thread_local std::vector<std::size_t> many;
    const std::size_t bounds = shape.bounds.size();
    if (bounds > few.size()) many.resize(bounds);
    const std::span byte_bounds(bounds > few.size() ? many.data() : few.data(), bounds);
    for (std::size_t r = 0; r < bounds; ++r) byte_bounds[r] = encoded(bound(r));

    const auto me = static_cast<std::size_t>(exchange.rank());
    const View values = exchange.scratch(slices.count, DType::f32);
    const View blocks = exchange.scratch(encoded(slices.count), DType::u8);
    const View flat = values.slice(0, shape.count);
    const View my_values = values.slice(bound(me), bound(me + 1) - bound(me));
    const View my_blocks = slice_of(blocks, byte_bounds, exchange.rank());
    const View rows = exchange.scratch(slices.received, DType::u8)
                          .slice(0, my_blocks.count * static_cast<std::size_t>(shape.ranks()));

    exchange.gather(flat, exchange.local_scale());
    if (values.count > flat.count) {
      exchange.device().transfer(zeroing(values.slice(flat.count, values.count - flat.count)),
                                 stream);
    }
    kernels.to_halves(blocks, values, stream);
    exchange.all_to_all(blocks, byte_bounds, rows);
    kernels.from_halves(my_values, rows, exchange.common_scale(), stream);
    if (!shape.sharded || !slices.aligned) {
      kernels.to_halves(my_blocks, my_values, stream);
      exchange.all_gather(blocks, byte_bounds);
      kernels.from_halves(values, blocks, 1, stream);
    }
    exchange.scatter(flat);
  }
};

static_assert(Wire<Bf16> && Wire<Fp16>);

}  // namespace wire
}  // namespace gradsync
