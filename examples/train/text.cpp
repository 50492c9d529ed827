#include "text.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cwchar>
#include <cwctype>
#include <system_error>

#include "settings.hpp"

namespace train {

Text read_text(const std::string& path) {
  const auto unreadable = [&](int cause) {
    return BadInput("cannot read " + quote(path) + ": " + std::generic_category().message(cause) +
                    ". Give --text a file.");
  };
  std::FILE* file = std::fopen(path.c_str(), "rb");
  if (file == nullptr) throw unreadable(errno);

  // In blocks, since a pipe has no size.
  Text text;
  std::array<char, 1U << 16U> block{};
  while (!text.cut && std::feof(file) == 0 && std::ferror(file) == 0) {
    const std::size_t count = std::fread(block.data(), 1, block.size(), file);
    const std::size_t room = Text::most_bytes - text.bytes.size();
    text.bytes.append(block.data(), std::min(count, room));
    text.cut = count > room;
  }
  const int cause = std::ferror(file) != 0 ? errno : 0;
  (void)std::fclose(file);

  if (cause != 0) throw unreadable(cause);
  if (text.bytes.empty()) throw BadInput(quote(path) + " is empty. Give --text some text.");
  return text;
}

double byte_entropy(std::string_view bytes) {
  std::array<std::size_t, 256> counts{};
  for (const char byte : bytes) ++counts[static_cast<unsigned char>(byte)];
  double entropy = 0;
  for (const std::size_t count : counts) {
    const double share = static_cast<double>(count) / static_cast<double>(bytes.size());
    if (count > 0) entropy -= share * std::log(share);
  }
  return entropy;
}

std::string printable(std::string_view bytes) {
  std::string shown;
  while (!bytes.empty()) {
    std::mbstate_t state{};
    wchar_t letter = 0;
    const std::size_t length = std::mbrtowc(&letter, bytes.data(), bytes.size(), &state);
    const bool whole = length > 0 && length <= bytes.size();
    if (whole && (letter == L'\n' || std::iswprint(static_cast<std::wint_t>(letter)) != 0)) {
      shown += bytes.substr(0, length);
    } else if (letter == L'\t') {
      shown += ' ';
    } else if (!bytes.starts_with("\r\n")) {
      shown += '?';
    }
    bytes.remove_prefix(whole ? length : 1);
  }
  return shown;
}

std::string quote(std::string_view word) {
  std::string shown = printable(word);
  std::replace(shown.begin(), shown.end(), '\n', '?');
  return "'" + shown + "'";
}

}  // namespace train
