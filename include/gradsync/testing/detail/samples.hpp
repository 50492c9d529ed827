#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "gradsync/core/parameter.hpp"
#include "gradsync/testing/detail/examiner.hpp"

namespace gradsync::detail {

/// 32 parameters in 8 layers: of every dtype, from scalars and empty ones to one of 400 MB.
inline std::vector<Parameter> sample_model(std::size_t seed) {
  const std::array<Shape, 8> shapes{
      {{}, {0, 3}, {1}, {7}, {768}, {64, 3, 3, 3}, {768, 3072}, {50257, 2048}}};
  constexpr std::array parts{"weight", "bias", "norm.weight", "norm.bias"};
  std::vector<Parameter> model;
  model.reserve(32);
  for (std::size_t id = 0; id < 32; ++id) {
    model.push_back({cat("layer", id / 4, ".", parts[id % 4]), shapes[draw(8, seed, id, 0)],
                     seed % 2 == 0 ? DType::f32 : static_cast<DType>(draw(4, seed, id, 1))});
  }
  return model;
}

/// The parameters as another rank holds them: equal, but for their addresses.
inline std::vector<Parameter> at_other_addresses(std::vector<Parameter> model) {
  static std::array<std::byte, 256> somewhere;
  for (std::size_t id = 0; id < model.size(); ++id) {
    model[id].data = &somewhere[draw(somewhere.size(), id)];
  }
  return model;
}

}  // namespace gradsync::detail
