#pragma once

#include <cstddef>

#include "gradsync/core/wire.hpp"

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
/// Like `Bf16`, with 3 more bits of precision. Each rank's values must fit fp16, as must the
/// result.
struct Fp16 : detail::NarrowWire<DType::f16> {};

static_assert(Wire<Bf16> && Wire<Fp16>);

}  // namespace wire
}  // namespace gradsync
