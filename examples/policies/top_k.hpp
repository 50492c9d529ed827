#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <gradsync/core/wire.hpp>
#include <numeric>
#include <string>
#include <vector>

/// Wire: each rank sends only the largest of a bucket's values, with their positions. The rest
/// waits in the residual until it has grown large enough.
class TopK {
 public:
  explicit TopK(std::size_t one_in = 16) : one_in_(one_in) {}

  static constexpr gradsync::WireTraits traits() {
    return {.name = "top-k", .needs_slices = true, .error_feedback = true, .host_only = true};
  }

  [[nodiscard]] std::string settings() const { return "one in " + std::to_string(one_in_); }

  [[nodiscard]] std::size_t scratch_bytes(const gradsync::BucketShape& shape) const {
    return 4 * ((2 * shape.count) + (2 * kept(shape) * static_cast<std::size_t>(shape.ranks())));
  }

  void reduce(gradsync::Exchange& exchange) {
    using gradsync::DType;
    const gradsync::BucketShape& shape = exchange.shape();
    const std::size_t k = kept(shape);
    bounds_.resize(shape.bounds.size());
    for (std::size_t r = 0; r < bounds_.size(); ++r) bounds_[r] = 2 * k * r;
    const auto values = exchange.scratch(shape.count, DType::f32).as<float>();
    const auto order = exchange.scratch(shape.count, DType::i32).as<std::int32_t>();
    const auto pairs = exchange.scratch(bounds_.back(), DType::i32).as<std::int32_t>();

    exchange.gather(values, exchange.local_scale() * exchange.common_scale());
    exchange.add_residual(values);

    // Magnitudes order like their bits. That puts a NaN first, so every rank gets to see it.
    const auto size = [&](std::int32_t i) {
      return std::bit_cast<std::uint32_t>(values[i]) & 0x7fffffffU;
    };
    std::iota(order.begin(), order.end(), 0);
    std::nth_element(order.data(), order.data() + k, order.data() + order.size(),
                     [&](std::int32_t a, std::int32_t b) { return size(a) > size(b); });
    const auto mine = pairs.subspan(bounds_[exchange.rank()], 2 * k);
    for (std::size_t i = 0; i < k; ++i) {
      mine[2 * i] = order[i];
      mine[(2 * i) + 1] = std::bit_cast<std::int32_t>(values[order[i]]);
      values[order[i]] = 0;
    }
    exchange.keep_residual(values);
    exchange.all_gather(pairs, bounds_);

    // Every rank adds in the same order, and so gets the same bits.
    std::fill(values.begin(), values.end(), 0.0F);
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      values[pairs[i]] += std::bit_cast<float>(pairs[i + 1]);
    }
    exchange.scatter(values);
  }

 private:
  [[nodiscard]] std::size_t kept(const gradsync::BucketShape& shape) const {
    return (shape.count + one_in_ - 1) / one_in_;
  }

  std::size_t one_in_;
  std::vector<std::size_t> bounds_;
};

static_assert(gradsync::Wire<TopK>);
