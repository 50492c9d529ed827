#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdio>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace gradsync::detail {

/// One word of a message: text or a number.
class Word {
 public:
  Word(const char* text) : text_(text) {}
  Word(std::string_view text) : text_(text) {}
  Word(std::string text) : text_(std::move(text)) {}
  template <std::integral Integer>
  Word(Integer value) : text_(std::to_string(value)) {}
  Word(double value) {
    std::array<char, 32> digits{};
    (void)std::snprintf(digits.data(), digits.size(), "%.6g", value);
    text_ = digits.data();
  }

  [[nodiscard]] const std::string& text() const noexcept { return text_; }

 private:
  std::string text_;
};

[[gnu::cold]] inline std::string join_words(std::initializer_list<Word> words) {
  std::string text;
  for (const Word& word : words) text += word.text();
  return text;
}

/// Concatenates text and numbers.
template <class... Words>
[[gnu::cold, gnu::noinline]] std::string cat(const Words&... words) {
  return join_words({Word(words)...});
}

/// A user's name in quotes, with control characters spelled out so that it cannot forge a log line.
[[gnu::cold]] inline std::string quote(std::string_view name) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string text = "'";
  for (const char letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || code == 0x7f) {
      text += {'\\', 'x', hex[code >> 4U], hex[code & 15U]};
    } else {
      text += letter;
    }
  }
  return text + "'";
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
