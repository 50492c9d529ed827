#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace train {

/// The part of a file that is learnt.
struct Text {
  static constexpr std::size_t most_bytes = std::size_t{64} << 20U;
  std::string bytes;
  bool cut = false;  ///< The file goes on.
};

/// Reads up to `Text::most_bytes`. Throws `BadInput` if the file is empty or cannot be read.
Text read_text(const std::string& path);

/// The entropy of the byte frequencies, in nats: the loss of a model that ignores its context.
double byte_entropy(std::string_view bytes);

/// The bytes, with '?' for all but line feeds and the characters that the locale can print.
std::string printable(std::string_view bytes);

/// A user's word, on one line and in quotes.
std::string quote(std::string_view word);

}  // namespace train
