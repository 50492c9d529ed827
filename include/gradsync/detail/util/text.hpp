#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdio>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace gradsync::detail {

/// One word of a message: borrowed text or a number. It has no destructor, which keeps the many
/// calls that build a message quick to compile.
class MessageWord {
 public:
  MessageWord(const char* text) noexcept : text_(text) {}
  MessageWord(std::string_view text) noexcept : text_(text) {}
  MessageWord(const std::string& text) noexcept : text_(text) {}
  MessageWord(double value) noexcept : kind_(Kind::real), real_(value) {}
  template <std::integral Integer>
  MessageWord(Integer value) noexcept
      : kind_(std::is_signed_v<Integer> ? Kind::integer : Kind::natural),
        bits_(static_cast<unsigned long long>(value)) {}

  void append_to(std::string& text) const {
    std::array<char, 32> digits{};
    char* const to = digits.data();
    switch (kind_) {
      case Kind::text: text += text_; return;
      case Kind::real: (void)std::snprintf(to, digits.size(), "%.6g", real_); break;
      case Kind::natural: (void)std::snprintf(to, digits.size(), "%llu", bits_); break;
      case Kind::integer:
        (void)std::snprintf(to, digits.size(), "%lld", static_cast<long long>(bits_));
    }
    text += to;
  }

 private:
  enum class Kind : char { text, real, natural, integer };
  Kind kind_ = Kind::text;
  std::string_view text_;
  double real_ = 0;
  unsigned long long bits_ = 0;
};

using MessageWords = std::initializer_list<MessageWord>;

[[gnu::cold]] inline std::string join_words(MessageWords words) {
  std::string text;
  for (const MessageWord& word : words) word.append_to(text);
  return text;
}

/// Concatenates text and numbers.
template <class... Words>
[[gnu::cold]] std::string cat(const Words&... words) {
  return join_words({words...});
}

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

/// Valid UTF-8: any other byte of `text` is spelled out as `\xNN`. With `one_line`, so are control
/// characters.
[[gnu::cold]] inline std::string valid_text(std::string_view text, bool one_line = false) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string valid;
  while (!text.empty()) {
    const auto code = static_cast<unsigned char>(text[0]);
    const std::size_t length = code < 0x80 ? 1 : utf8_length(text);
    if (length == 0 || (one_line && (code < 0x20 || code == 0x7f))) {
      valid += {'\\', 'x', hex[code >> 4U], hex[code & 15U]};
    } else {
      valid += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return valid;
}

/// A user's name in quotes, on one line, so that it cannot forge a log entry.
[[gnu::cold]] inline std::string quote(std::string_view name) {
  return cat("'", valid_text(name, true), "'");
}

/// "a, b, c and 7 more", from the text of each of `count` items.
template <class TextOf>
[[gnu::cold]] std::string list(std::size_t count, std::size_t most, TextOf text_of) {
  std::string text;
  for (std::size_t i = 0; i < count && i < most; ++i) {
    if (i > 0) text += ", ";
    text += text_of(i);
  }
  return count > most ? cat(text, " and ", count - most, " more") : text;
}

/// "rank 2" or "ranks 1, 3".
[[gnu::cold]] inline std::string rank_list(std::span<const int> ranks) {
  return cat(ranks.size() == 1 ? "rank " : "ranks ",
             list(ranks.size(), 32, [&](std::size_t i) { return std::to_string(ranks[i]); }));
}

/// "'a', 'b' and 7 more".
[[gnu::cold]] inline std::string name_list(std::span<const std::string> names) {
  return list(names.size(), 8, [&](std::size_t i) { return quote(names[i]); });
}

}  // namespace gradsync::detail
