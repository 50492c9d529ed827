#pragma once

#include <cstdint>
#include <string>

namespace gradsync {

/// How the ranks' numbers become one. They are taken in rank order and in fp64, so every rank gets
/// the same bits. A NaN on any rank gives NaN.
enum class Combine : std::uint8_t { sum, mean, min, max };

/// A number, such as the loss, that travels with each step's record. See `ReducerBase::set_metric`.
struct Metric {
  std::string name;
  Combine combine = Combine::mean;
};

}  // namespace gradsync
