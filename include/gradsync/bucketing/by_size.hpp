#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>
#include <vector>

#include "gradsync/core/plan.hpp"

namespace gradsync::bucketing {

/// Fills buckets in the reverse of registration order, one dtype each.
///
/// The first bucket is small, so that communication starts early. On the host a bucket stays within
/// its cap if it can. The last ones shrink by halves, because no computation is left to hide them.
/// A tensor of more than twice the cap is split, so that it pipelines and scratch memory stays
/// small.
///
/// On a GPU each collective costs a launch and NCCL pipelines within it, so there are fewer: a
/// bucket takes whole tensors until it has reached its cap, as DDP's do. A `cap_bytes` below 1 MiB
/// asks for small buckets, and gets the host's plan.
struct BySize {
  std::size_t cap_bytes = std::size_t{25} << 20U;
  std::size_t first_bytes = std::size_t{1}
                            << 20U;  ///< The first bucket's cap, and a host's last's.

  [[nodiscard]] Plan plan(const PlanInput& input) const {
    if (input.order.empty()) return {};
    const bool host = input.parameters[input.order.front()].memory == Memory::host;
    return host || cap_bytes < std::size_t{1} << 20U ? within_caps(input) : reaching_caps(input);
  }

 private:
  struct Open {
    Bucket pieces;
    std::size_t bytes = 0;
    std::size_t cap = 0;
    std::size_t last = 0;
  };

  static std::size_t bytes_of(ParamId id, const PlanInput& input) {
    return input.parameters[id].count() * size_of(input.accumulation[id]);
  }

  [[nodiscard]] Plan reaching_caps(const PlanInput& input) const {
    const auto dtype_of = [&](ParamId id) {
      return static_cast<std::size_t>(input.parameters[id].dtype);
    };
    std::array<Open, 4> open;
    for (std::size_t position = 0; position < input.order.size(); ++position) {
      open.at(dtype_of(input.order[position])).last = position;
    }
    Plan plan;
    for (std::size_t position = 0; position < input.order.size(); ++position) {
      const ParamId id = input.order[position];
      Open& bucket = open.at(dtype_of(id));
      if (bucket.pieces.empty()) {
        bucket.bytes = 0;
        bucket.cap = position == 0 ? std::min(cap_bytes, first_bytes) : cap_bytes;
      }
      bucket.pieces.push_back({id, 0, input.parameters[id].count()});
      bucket.bytes += bytes_of(id, input);
      if (bucket.bytes >= bucket.cap || position == bucket.last) {
        plan.push_back(std::exchange(bucket.pieces, {}));
      }
    }
    return plan;
  }

  [[nodiscard]] Plan within_caps(const PlanInput& input) const {
    std::size_t remaining = 0;
    for (const ParamId id : input.order) remaining += bytes_of(id, input);

    // A bucket gets its position in the plan when its last piece is added: `ends` has, for each
    // position in the order, the buckets that end there.
    std::vector<Plan> ends(input.order.size());
    std::array<Open, 4> open;
    const auto close = [&](Open& bucket) {
      if (!bucket.pieces.empty()) ends[bucket.last].push_back(std::move(bucket.pieces));
      bucket = {};
    };

    for (std::size_t position = 0; position < input.order.size(); ++position) {
      const ParamId id = input.order[position];
      const std::size_t bytes = bytes_of(id, input);
      Open& bucket = open.at(static_cast<std::size_t>(input.parameters[id].dtype));
      if (bucket.bytes + bytes > bucket.cap) close(bucket);
      if (bytes / 2 > cap_bytes) {
        split(id, input, ends[position]);
      } else {
        if (bucket.pieces.empty()) {
          const std::size_t wanted = position == 0 ? 0 : remaining / 2;
          bucket.cap = std::min(cap_bytes, std::max(first_bytes, wanted));
        }
        bucket.pieces.push_back({id, 0, input.parameters[id].count()});
        bucket.bytes += bytes;
        bucket.last = position;
      }
      remaining -= bytes;
    }
    for (Open& bucket : open) close(bucket);

    Plan plan;
    for (Plan& buckets : ends) {
      for (Bucket& bucket : buckets) plan.push_back(std::move(bucket));
    }
    return plan;
  }

  void split(ParamId id, const PlanInput& input, Plan& plan) const {
    // Whole cache lines, so that every piece is aligned.
    const std::size_t length =
        std::max<std::size_t>(cap_bytes / size_of(input.accumulation[id]) / 64, 1) * 64;
    const std::size_t count = input.parameters[id].count();
    for (std::size_t offset = 0; offset < count; offset += length) {
      plan.push_back({{id, offset, std::min(length, count - offset)}});
    }
  }
};

static_assert(BucketingPolicy<BySize>);

}  // namespace gradsync::bucketing
