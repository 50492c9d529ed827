#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "gradsync/core/view.hpp"

namespace gradsync {

/// How the ranks' copies of a module buffer are made equal when a step ends.
enum class BufferRule : std::uint8_t {
  broadcast,       ///< The root's bytes: for redrawn random features.
  mean,            ///< For running statistics. Integers round to the nearest, and halves upwards.
  sum_of_changes,  ///< The root's value plus what the others added to theirs. Integers wrap around.
  local,           ///< Left alone.
};

constexpr std::string_view name_of(BufferRule rule) noexcept {
  switch (rule) {
    case BufferRule::broadcast: return "broadcast";
    case BufferRule::mean: return "mean";
    case BufferRule::sum_of_changes: return "sum_of_changes";
    case BufferRule::local: return "local";
  }
  return "unknown";
}

/// Module state that forward changes. Show a type that has no `DType` as bytes, and broadcast it.
struct ModuleBuffer {
  std::string name;  ///< Unique, and the same on every rank.
  View values;
  BufferRule rule = BufferRule::broadcast;
};

}  // namespace gradsync
