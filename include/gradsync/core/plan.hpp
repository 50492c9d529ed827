#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <vector>

#include "gradsync/core/parameter.hpp"

namespace gradsync {

/// Consecutive elements of one parameter.
struct Piece {
  ParamId id = 0;
  std::size_t offset = 0;
  std::size_t count = 0;

  friend bool operator==(const Piece&, const Piece&) = default;
};

/// Pieces that travel together. Their parameters have one dtype.
using Bucket = std::vector<Piece>;

/// Buckets in launch order. They cover each element of the parameters in `PlanInput::order` once,
/// the pieces of a parameter ascend, and no bucket or piece is empty.
using Plan = std::vector<Bucket>;

/// What a bucketing policy plans from. It is the same on every rank.
struct PlanInput {
  std::span<const Parameter> parameters;  ///< All of them, by id.
  std::span<const DType> accumulation;    ///< The type in which each one's gradient is stored.
  /// The parameters to put into buckets (not frozen, not empty), in the order in which they should
  /// arrive.
  std::span<const ParamId> order;
};

/// The elements of a parameter that one rank owns.
struct Shard {
  int rank = 0;
  std::size_t offset = 0;
  std::size_t count = 0;

  friend bool operator==(const Shard&, const Shard&) = default;
};

/// A pure function from parameters to a plan. `PlanInput::order` is the reverse of registration,
/// unless the policy has `bool follows_arrivals() const` and it returns true: then the reducer
/// plans again from the observed order, after the first step and whenever that order drifts.
template <class B>
concept BucketingPolicy = requires(const B& policy, PlanInput input) {
  { policy.plan(input) } -> std::same_as<Plan>;
} && std::move_constructible<B>;

/// A bucketing under which each rank gets only its own shard of the result. `shards` is called once
/// for each parameter. They ascend, cover it exactly, and name each rank at most once.
template <class B>
concept ShardingPolicy =
    BucketingPolicy<B> && requires(const B& policy, const Parameter& parameter, int ranks) {
      { policy.shards(ParamId{}, parameter, ranks) } -> std::same_as<std::vector<Shard>>;
    };

namespace detail {

template <BucketingPolicy B>
bool follows_arrivals(const B& policy) {
  if constexpr (requires { policy.follows_arrivals(); }) {
    return policy.follows_arrivals();
  } else {
    return false;
  }
}

}  // namespace detail
}  // namespace gradsync
