#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "gradsync/detail/util/text.hpp"

namespace gradsync::detail {

/// A policy's optional `settings()`, which the ranks compare.
template <class Policy>
std::string settings_of(Policy& policy) {
  if constexpr (requires {
                  { policy.settings() } -> std::convertible_to<std::string_view>;
                }) {
    return std::string(std::string_view(policy.settings()));
  } else {
    return {};
  }
}

/// For messages. The settings are not shortened, since ranks compare this text.
inline std::string settings_text(const std::string& settings) {
  return settings.empty() ? "" : " with the settings (" + settings + ")";
}

inline std::string wire_text(std::string_view name, const std::string& settings) {
  return "the wire " + quote(name) + settings_text(settings);
}

}  // namespace gradsync::detail
