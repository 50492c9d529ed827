#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "gradsync/detail/util/text.hpp"

namespace gradsync::detail {

/// Any bytes as a JSON string. What is not UTF-8 becomes U+FFFD.
inline std::string json_string(std::string_view text) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string json = "\"";
  while (!text.empty()) {
    const auto code = static_cast<unsigned char>(text[0]);
    const std::size_t length = code < 0x80 ? 1 : utf8_length(text);
    if (length == 0) {
      json += "\\ufffd";
    } else if (code < 0x20 || code == '"' || code == '\\' || code == '<') {
      json += {'\\', 'u', '0', '0', hex[code >> 4U], hex[code & 15U]};
    } else {
      json += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return json + '"';
}

}  // namespace gradsync::detail
