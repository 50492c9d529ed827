#pragma once

// Seeded backward passes. Any rank can work out any other rank's, so the reference needs no
// communication.

#include <cstddef>
#include <cstdint>
#include <gradsync/gradsync.hpp>
#include <string>
#include <utility>
#include <vector>

#include "support/numbers.hpp"

namespace support {

using namespace gradsync;

enum class BucketingKind : std::uint8_t { by_size, by_arrival, groups };
enum class WireKind : std::uint8_t { plain, bf16, fp16, int8 };
enum class UnusedKind : std::uint8_t { keep_absent, zero_fill, forbid };

/// One run of the property test. Every rank passes the same.
struct PropertyCase {
  std::uint64_t seed = 1;
  std::size_t steps = 20;
  BucketingKind bucketing = BucketingKind::by_size;
  bool sharded = false;
  bool main_grad = false;
  WireKind wire = WireKind::plain;
  UnusedKind unused = UnusedKind::keep_absent;
  Reduction reduction = Reduction::mean;
  Launch launch = Launch::automatic;
  std::size_t cap_bytes = 512;
  bool chaos = false;  ///< Ranks also abandon steps, sit them out, and pause.
  Seconds deadline{120};
};

inline constexpr std::size_t property_parameters = 14;
inline constexpr ParamId frozen_at_first = 5;
inline bool is_stable(ParamId id) { return id == 3 || id == 10; }

/// Mixed dtypes, with an empty tensor and ones that are split across buckets.
inline std::vector<Parameter> property_model(std::uint64_t seed) {
  Random random(seed);
  std::vector<Parameter> model;
  for (ParamId id = 0; id < property_parameters; ++id) {
    const std::size_t count = id == 7 ? 0 : 1 + random.below(id % 6 == 2 ? 1500 : 90);
    const auto dtype = id % 2 == 0 ? DType::f32 : static_cast<DType>(random.below(4));
    model.push_back({.name = "p" + std::to_string(id),
                     .shape = {static_cast<std::int64_t>(count)},
                     .dtype = dtype,
                     .frozen = id == frozen_at_first});
  }
  return model;
}

/// What one rank does in one step.
struct Backward {
  struct Arrival {
    ParamId id;
    std::uint64_t values;  ///< Seeds the gradient.
  };

  std::vector<std::vector<Arrival>> micro_batches;
  double weight = 1;
  bool abandons = false;

  [[nodiscard]] std::size_t count(ParamId id) const {
    std::size_t total = 0;
    for (const auto& batch : micro_batches) {
      for (const Arrival& arrival : batch) total += arrival.id == id ? 1 : 0;
    }
    return total;
  }
};

/// A rank keeps a pattern for six steps, so that a forecast forms, and breaks it now and then.
inline Backward backward_of(const PropertyCase& test, int rank, std::size_t step) {
  const auto r = static_cast<std::uint64_t>(rank);
  Random once(test.seed, r + 1, 2 * step);
  Random usual(test.seed, r + 1, (2 * (step / 6)) + 1);
  Random& pattern = once.chance(30) ? once : usual;
  // Under the forbidding policy, most steps must use everything, or nothing would be reduced.
  const bool complete = test.unused == UnusedKind::forbid && step % 5 != 3;

  Backward backward;
  backward.micro_batches.resize(pattern.chance(30) ? 2 + pattern.below(2) : 1);
  for (auto& batch : backward.micro_batches) {
    for (ParamId id = 0; id < property_parameters; ++id) {
      std::size_t count = complete ? 1 + pattern.below(3) : pattern.below(4);
      // Long enough for their buckets to be left out, and then they return.
      if (!complete && (id == 2 || id == 13) && step % 20 < 11) count = 0;
      if (id == frozen_at_first && step < 4) count = 0;
      for (; count > 0; --count) batch.push_back({id, 0});
    }
    for (std::size_t i = batch.size(); i > 1; --i) std::swap(batch[i - 1], batch[pattern.below(i)]);
  }
  for (auto& batch : backward.micro_batches) {
    for (Backward::Arrival& arrival : batch) arrival.values = once.next();
  }
  if (test.reduction == Reduction::weighted_mean) {
    backward.weight = 1 + static_cast<double>(once.below(4000));
  }
  if (test.chaos && once.chance(8)) backward.weight = 0;
  if (test.chaos && once.chance(4)) {
    backward.abandons = true;
    backward.micro_batches.back().resize(once.below(backward.micro_batches.back().size() + 1));
  }
  return backward;
}

}  // namespace support
