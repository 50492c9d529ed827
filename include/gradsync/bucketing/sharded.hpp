#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "gradsync/bucketing/by_size.hpp"
#include "gradsync/detail/util/settings.hpp"

namespace gradsync::bucketing {

/// Decides who owns which elements of a parameter. See `ShardingPolicy`.
using Ownership = std::function<std::vector<Shard>(ParamId, const Parameter&, int ranks)>;

}  // namespace gradsync::bucketing

namespace gradsync::detail {

/// Deals `count` elements to consecutive ranks from `first` on, `length` to each.
inline std::vector<Shard> deal(std::size_t count, std::size_t length, std::size_t first,
                               std::size_t ranks) {
  std::vector<Shard> shards;
  for (std::size_t offset = 0; offset < count; offset += length) {
    shards.push_back({static_cast<int>(first++ % ranks), offset, std::min(length, count - offset)});
  }
  return shards;
}

}  // namespace gradsync::detail

namespace gradsync::bucketing {

/// Rank `r` owns the r-th of equal parts of every tensor, rounded up: the last may be short or
/// empty.
inline std::vector<Shard> even_shards(ParamId /*id*/, const Parameter& parameter, int ranks) {
  const auto parts = static_cast<std::size_t>(ranks);
  return detail::deal(parameter.count(), (parameter.count() + parts - 1) / parts, 0, parts);
}

/// Equal parts in multiples of 64 elements and of at least 1,024, dealt from a rank that turns with
/// the id. Small tensors stay whole, so the number of shards does not grow with the number of
/// ranks.
inline std::vector<Shard> balanced_shards(ParamId id, const Parameter& parameter, int ranks) {
  const auto parts = static_cast<std::size_t>(ranks);
  const std::size_t length = (((parameter.count() + parts - 1) / parts) + 63) / 64 * 64;
  // Multiplied, so that the same tensor of each layer does not fall on the same rank.
  const std::size_t first = (id * 0x9e3779b97f4a7c15U) >> 40U;
  return detail::deal(parameter.count(), std::max<std::size_t>(length, 1024), first, parts);
}

/// Reduce-scatter over the buckets of `Inner`, for sharded optimizers. Ownership depends only on a
/// parameter's id and size and on the number of ranks, so it survives replanning and restarts.
template <BucketingPolicy Inner = BySize>
struct Sharded {
  Inner inner{};
  Ownership ownership = balanced_shards;

  [[nodiscard]] Plan plan(const PlanInput& input) const { return inner.plan(input); }

  [[nodiscard]] bool follows_arrivals() const { return detail::follows_arrivals(inner); }
  [[nodiscard]] std::string settings() const { return detail::settings_of(inner); }

  [[nodiscard]] std::vector<Shard> shards(ParamId id, const Parameter& parameter, int ranks) const {
    if (!ownership) throw UsageError("bucketing::Sharded was given an empty ownership function.");
    return ownership(id, parameter, ranks);
  }
};

template <class Inner>
Sharded(Inner) -> Sharded<Inner>;
template <class Inner, class Function>
Sharded(Inner, Function) -> Sharded<Inner>;

static_assert(ShardingPolicy<Sharded<>>);

}  // namespace gradsync::bucketing
