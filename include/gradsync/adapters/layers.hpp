#pragma once

#include <cstddef>
#include <optional>

#include "gradsync/core/parameter.hpp"

namespace gradsync {

/// One slice of a tensor whose first dimension is the layer, as a parameter of its own, named as in
/// `qkv[3]`. So each layer is declared final, bucketed and sharded by itself. List the slices in
/// the order of forward: all of layer 0, then all of layer 1.
///
/// If `stacked` has the caller's `gradient` memory, `accumulation` must give its type.
inline Parameter layer_of(const Parameter& stacked, std::size_t layer,
                          std::optional<DType> accumulation = {}) {
  const auto refusal = [&](const auto&... words) {
    return UsageError(detail::cat(detail::quote(stacked.name), words...),
                      {.parameters = {stacked.name}});
  };
  if (stacked.shape.empty() || stacked.shape[0] < 0 ||
      layer >= static_cast<std::size_t>(stacked.shape[0])) {
    throw refusal(" has no layer ", layer, ": its first dimension, which counts the layers, is ",
                  stacked.shape.empty() ? "missing" : detail::cat(stacked.shape[0]), ".");
  }
  if (stacked.gradient != nullptr && !accumulation) {
    throw refusal(" has gradient memory, so layer_of needs the type of its elements.");
  }
  Parameter slice = stacked;
  slice.name = detail::cat(stacked.name, "[", layer, "]");
  slice.shape.erase(slice.shape.begin());
  const std::size_t before = layer * slice.count();
  const auto advance = [&](void*& data, DType dtype) {
    data = static_cast<std::byte*>(data) + (before * size_of(dtype));
  };
  if (slice.data != nullptr) advance(slice.data, slice.dtype);
  if (slice.gradient != nullptr) advance(slice.gradient, *accumulation);
  // An offset that is past the limit stays there, and does not wrap around.
  if (slice.block_offset && *slice.block_offset <= limits::total_bytes)
    *slice.block_offset += before;
  return slice;
}

}  // namespace gradsync
