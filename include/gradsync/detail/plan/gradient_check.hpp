#pragma once

#include <cstdint>
#include <string>

#include "gradsync/detail/plan/model.hpp"

namespace gradsync::detail {

/// Why `gradient` cannot be the parameter's, in words that follow its name. Empty if it can.
inline std::string fault_of_gradient(const Model& model, ParamId id, ConstView gradient) {
  if (gradient.count != model.count(id)) {
    return cat("has ", model.count(id), " elements, but its gradient has ", gradient.count, ".");
  }
  if (gradient.dtype != model.dtype(id) && gradient.dtype != model.accumulation()[id]) {
    return cat("is ", name_of(model.dtype(id)), ", but its gradient is ", name_of(gradient.dtype),
               ".");
  }
  if (gradient.count == 0) return {};
  if (gradient.data == nullptr) return "was given a null pointer as its gradient.";
  if (gradient.memory != model.memory()) {
    return cat("needs a gradient in ", name_of(model.memory()), " memory, not in ",
               name_of(gradient.memory), " memory.");
  }
  if (gradient.memory != Memory::host &&
      reinterpret_cast<std::uintptr_t>(gradient.data) % size_of(gradient.dtype) != 0) {
    return "has a gradient that is not aligned to its elements, which a GPU needs.";
  }
  return {};
}

}  // namespace gradsync::detail
