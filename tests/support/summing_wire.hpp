#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <gradsync/core/wire.hpp>

namespace support {

/// A wire for any device whose state can be read off its result: that is 100 plus the sum of the
/// mean gradients of this step and of all that counted. The state is that sum if it is
/// `replicated`, and else this rank's share of it.
struct Summing {
  bool replicated = true;

  static constexpr gradsync::WireTraits traits() { return {.name = "summing"}; }
  static std::size_t scratch_bytes(const gradsync::BucketShape& shape) { return 4 * shape.count; }

  [[nodiscard]] gradsync::StateShape state_shape(const gradsync::Parameter& parameter) const {
    return {.count = parameter.count(), .replicated = replicated};
  }
  static void init_state(const gradsync::Parameter& /*parameter*/, gradsync::View state) {
    std::ranges::fill(state.as<float>(), 100.0F);
  }

  void reduce(gradsync::Exchange& exchange) const {
    const gradsync::View flat = exchange.scratch(exchange.shape().count, gradsync::DType::f32);
    exchange.gather(flat, exchange.local_scale());
    if (replicated) exchange.all_reduce({&flat, 1}, exchange.common_scale());
    for (const auto& [piece, position, owner] : exchange.shape().segments) {
      const gradsync::View part = flat.slice(position, piece.count);
      const auto state = exchange.state(piece.id).slice(piece.offset, piece.count);
      const auto next = exchange.next_state(piece.id).slice(piece.offset, piece.count);
      exchange.device().transfer({part, state, 1, true}, exchange.stream());
      exchange.device().transfer({next, part}, exchange.stream());
    }
    if (!replicated) exchange.all_reduce({&flat, 1}, exchange.common_scale());
    exchange.scatter(flat);
  }
};

/// Multiplies a gradient by the number of steps that counted for its parameter, this one included.
/// It keeps that number on the host.
struct CountingOnHost {
  static constexpr gradsync::WireTraits traits() {
    return {.name = "counting", .whole_tensors = true};
  }
  static std::size_t scratch_bytes(const gradsync::BucketShape& shape) { return 4 * shape.count; }
  static gradsync::StateShape state_shape(const gradsync::Parameter& /*parameter*/) {
    return {.count = 1, .dtype = gradsync::DType::i64, .replicated = true, .on_host = true};
  }

  static void reduce(gradsync::Exchange& exchange) {
    const gradsync::View flat = exchange.scratch(exchange.shape().count, gradsync::DType::f32);
    exchange.gather(flat, exchange.local_scale());
    exchange.all_reduce({&flat, 1}, exchange.common_scale());
    for (const auto& [piece, position, owner] : exchange.shape().segments) {
      const std::int64_t steps = exchange.state(piece.id).as<std::int64_t>()[0] + 1;
      exchange.next_state(piece.id).as<std::int64_t>()[0] = steps;
      const gradsync::View part = flat.slice(position, piece.count);
      exchange.device().transfer({part, part, static_cast<double>(steps)}, exchange.stream());
    }
    exchange.scatter(flat);
  }
};

}  // namespace support
