#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <gradsync/core/wire.hpp>
#include <string>
#include <utility>

/// Wire: each step sends one of a tensor's `parts`, and the others wait in the residual. The state
/// says whose turn it is, so a step that is dropped costs no part its turn.
struct InTurns {
  std::size_t parts = 4;

  static constexpr gradsync::WireTraits traits() {
    return {.name = "in turns", .error_feedback = true, .host_only = true, .whole_tensors = true};
  }
  [[nodiscard]] std::string settings() const { return std::to_string(parts) + " parts"; }

  static gradsync::StateShape state_shape(const gradsync::Parameter& /*parameter*/) {
    return {.count = 1, .dtype = gradsync::DType::i64, .replicated = true};
  }
  // Tensors begin at different turns.
  static void init_state(const gradsync::Parameter& parameter, gradsync::View state) {
    state.as<std::int64_t>()[0] = static_cast<std::int64_t>(parameter.name.size());
  }

  static std::size_t scratch_bytes(const gradsync::BucketShape& shape) {
    return 2 * shape.count * sizeof(float);
  }

  void reduce(gradsync::Exchange& exchange) const {
    const gradsync::BucketShape& shape = exchange.shape();
    const auto flat = exchange.scratch(shape.count, gradsync::DType::f32).as<float>();
    const auto packed = exchange.scratch(shape.count, gradsync::DType::f32).as<float>();
    const auto part_of = [&](const gradsync::Segment& segment) {
      const auto turn = exchange.state(segment.piece.id).as<std::int64_t>()[0];
      const std::size_t length = (segment.piece.count + parts - 1) / parts;
      const std::size_t begin = std::min(turn % parts * length, segment.piece.count - 1);
      return flat.subspan(segment.position + begin, std::min(length, segment.piece.count - begin));
    };
    exchange.gather(flat, exchange.local_scale() * exchange.common_scale());
    exchange.add_residual(flat);

    std::size_t sent = 0;
    for (const gradsync::Segment& segment : shape.segments) {
      for (float& value : part_of(segment)) packed[sent++] = std::exchange(value, 0.0F);
    }
    // A NaN or an infinity that stayed behind must still spoil this step.
    for (const float value : flat) packed[0] += 0 * value;
    exchange.keep_residual(flat);
    const gradsync::View view = packed.first(sent);
    exchange.all_reduce({&view, 1}, 1);

    std::ranges::fill(flat, 0.0F);
    std::size_t taken = 0;
    for (const gradsync::Segment& segment : shape.segments) {
      for (float& value : part_of(segment)) value = packed[taken++];
      const gradsync::ParamId id = segment.piece.id;
      exchange.next_state(id).as<std::int64_t>()[0] = exchange.state(id).as<std::int64_t>()[0] + 1;
    }
    exchange.scatter(flat);
  }
};
