#pragma once

#include <exception>
#include <type_traits>
#include <utility>

#include "gradsync/backend/any.hpp"
#include "gradsync/bucketing/any.hpp"
#include "gradsync/precision/any.hpp"
#include "gradsync/unused/any.hpp"

namespace gradsync::detail {

struct Policies {
  bucketing::Any bucketing;
  precision::Any precision;
  unused::Any unused;
  backend::Any backend;
};

/// A wire's traits if the compiler knows them, and otherwise those that nothing can object to.
template <class Precision>
constexpr WireTraits known_traits() {
  if constexpr (requires {
                  typename std::bool_constant<decltype(Precision::wire)::traits().shardable>;
                }) {
    return decltype(Precision::wire)::traits();
  } else {
    return {.name = "", .shardable = true};
  }
}

/// Refuses a policy that misses its concept, or a pair that cannot work, with one readable error.
template <class Bucketing, class Precision, class Unused, class Backend>
class Composition {
  static constexpr bool valid = BucketingPolicy<Bucketing> && PrecisionPolicy<Precision> &&
                                UnusedPolicy<Unused> && CollectiveBackend<Backend>;
  static constexpr bool sharded = valid && ShardingPolicy<Bucketing>;

  static_assert(BucketingPolicy<Bucketing>,
                "gradsync: a bucketing policy needs `Plan plan(const PlanInput&) const`");
  static_assert(PrecisionPolicy<Precision>,
                "gradsync: a precision policy needs `DType accumulation_type(DType) const` and a "
                "member `wire` with traits(), scratch_bytes(shape) and reduce(exchange)");
  static_assert(UnusedPolicy<Unused>,
                "gradsync: an unused-parameter policy needs `Verdict judge(const Absence&) const`");
  static_assert(CollectiveBackend<Backend>,
                "gradsync: a backend needs rank, size, device, all_reduce, broadcast, combine_bits "
                "and abort");
  static_assert(!sharded || (known_traits<Precision>().shardable &&
                             !known_traits<Precision>().whole_tensors),
                "gradsync: sharded bucketing needs a shardable wire");
  static_assert(!sharded || SlicingBackend<Backend>,
                "gradsync: sharded bucketing needs a backend with reduce_scatter, all_gather and "
                "all_to_all");
  static_assert(!valid || !known_traits<Precision>().needs_slices || SlicingBackend<Backend>,
                "gradsync: this wire needs a backend with reduce_scatter, all_gather and "
                "all_to_all");

 protected:
  static Policies erase(Bucketing bucketing, Precision precision, Unused unused, Backend backend) {
    if constexpr (valid) {
      return {std::move(bucketing), std::move(precision), std::move(unused), std::move(backend)};
    } else {
      std::terminate();  // an assertion above has failed, so this adds no second error
    }
  }
};

}  // namespace gradsync::detail
