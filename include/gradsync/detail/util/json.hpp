#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace gradsync::detail {

/// The length of the well-formed UTF-8 sequence of two or more bytes that `text` begins with, or 0.
inline std::size_t utf8_length(std::string_view text) noexcept {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0xc2 || lead > 0xf4) return 0;
  const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  if (text.size() < length) return 0;
  char32_t code = lead & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(text[i]);
    if ((next & 0xc0U) != 0x80U) return 0;
    code = (code << 6U) | (next & 0x3fU);
  }
  const bool overlong = (length == 3 && code < 0x800) || (length == 4 && code < 0x10000);
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return overlong || surrogate || code > 0x10ffff ? 0 : length;
}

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
