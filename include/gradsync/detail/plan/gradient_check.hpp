#pragma once

#include <cstdint>
#include <string>

#include "gradsync/detail/plan/model.hpp"

namespace gradsync::detail {

/// What keeps `view` from being used on a device with `memory`. Empty if nothing does.
inline std::string obstacle_to_using(ConstView view, Memory memory) {
  if (view.count == 0) return {};
  if (view.data == nullptr) return "a null pointer";
  if (view.memory != memory) {
    return cat(name_of(view.memory), " memory, but the backend works on ", name_of(memory),
               " memory");
  }
  if (memory != Memory::host &&
      reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    return "memory that is not aligned to its elements, which a GPU needs";
  }
  return {};
}

/// Why `values` cannot be a part of the parameter's gradient, in words that follow its name. Empty
/// if they can.
inline std::string fault_of_values(const Model& model, ParamId id, ConstView values) {
  if (values.dtype != model.dtype(id) && values.dtype != model.accumulation()[id]) {
    return cat("is ", name_of(model.dtype(id)), ", but its gradient is ", name_of(values.dtype),
               ".");
  }
  const std::string obstacle = obstacle_to_using(values, model.memory());
  return obstacle.empty() ? obstacle : cat("was given a gradient at ", obstacle, ".");
}

/// Throws a `UsageError` that begins with the step, the rank and the parameter's name.
[[noreturn, gnu::cold]] inline void throw_misuse(std::uint64_t step, int rank,
                                                 const Parameter& parameter, MessageWords words) {
  throw UsageError(
      cat("step ", step, " on rank ", rank, ": ", quote(parameter.name), " ", join_words(words)),
      {step, {rank}, {parameter.name}});
}

}  // namespace gradsync::detail
