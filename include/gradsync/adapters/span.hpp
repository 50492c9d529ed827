#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "gradsync/core/parameter.hpp"

namespace gradsync {

/// A parameter over a `std::vector`, a `std::span` or anything else that makes a `View`. With no
/// `shape` it has one dimension. Throws `UsageError` if the shape has another number of elements.
inline Parameter parameter(std::string name, View values, Shape shape = {}) {
  if (shape.empty()) shape.push_back(static_cast<std::int64_t>(values.count));
  Parameter result{std::move(name), std::move(shape), values.dtype, values.memory, values.data};
  if (result.count() != values.count) {
    throw UsageError(detail::cat(detail::quote(result.name), " has ", values.count,
                                 " values, but its shape has ", result.count(), " elements."),
                     {.parameters = {result.name}});
  }
  return result;
}

}  // namespace gradsync
