#pragma once

#include <cstddef>

#include "gradsync/core/wire.hpp"

namespace gradsync::wire {

/// Sends gradients in their accumulation type, from where they are stored.
struct Plain {
  static constexpr WireTraits traits() noexcept { return {.name = "plain", .shardable = true}; }

  static std::size_t scratch_bytes(const BucketShape& shape) noexcept {
    return shape.sharded ? shape.count * size_of(shape.dtype) : 0;
  }

  static void reduce(Exchange& exchange) {
    if (exchange.sum_in_place(detail::Rounding::none)) return;
    exchange.shape().sharded ? exchange.in_parts(sum) : sum(exchange);
  }

 private:
  static void sum(Exchange& exchange) {
    // A host backend scales as it sums, for free. NCCL cannot, and its 16-bit partial sums could
    // overflow, so on a GPU the whole scale is fused into the copy before it.
    const bool host = exchange.device().memory() == Memory::host;
    const double before = exchange.local_scale() * (host ? 1 : exchange.common_scale());
    const double after = host ? exchange.common_scale() : 1;

    const BucketShape& shape = exchange.shape();
    if (shape.sharded) {
      const View flat = exchange.scratch(shape.count, shape.dtype);
      exchange.gather(flat, before);
      exchange.reduce_scatter(flat, shape.bounds, after);
      exchange.scatter(flat);
    } else {
      exchange.all_reduce(exchange.in_place(before), after);
    }
  }
};

static_assert(Wire<Plain>);

}  // namespace gradsync::wire
