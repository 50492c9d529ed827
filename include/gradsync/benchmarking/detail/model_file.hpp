#pragma once

// The model file: a name and a shape on each line. docs/benchmarking.md describes it.

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <sstream>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "gradsync/core/parameter.hpp"

namespace gradsync::detail::bench {

inline void replace_all(std::string& text, std::string_view from, std::string_view to) {
  std::string result;
  std::size_t done = 0;
  for (std::size_t at = 0; (at = text.find(from, done)) != std::string::npos;
       done = at + from.size()) {
    result.append(text, done, at - done).append(to);
  }
  text = result.append(text, done);
}

inline bool is_digits(std::string_view word) {
  return !word.empty() && word.find_first_not_of("0123456789") == std::string_view::npos;
}

/// A part of the file in a message.
inline std::string excerpt(std::string_view text) {
  return quote(text.substr(0, 80)) + (text.size() > 80 ? "..." : "");
}

inline std::string read_name(std::istream& line) {
  std::string name;
  const bool in_quotes = line.peek() == '"';
  line >> std::quoted(name);
  if (in_quotes && line.eof()) throw UsageError("the name has no closing quote.");
  if (name.empty()) throw UsageError("the name is empty.");
  if (name.size() > limits::name_bytes) {
    throw UsageError(cat("the name is longer than the limit of ", limits::name_bytes, " bytes."));
  }
  if (in_quotes) return name;
  if (is_digits(name)) {
    throw UsageError(cat("it begins with the number ", name,
                         ". Write a name first, in double quotes if it is a number."));
  }
  if (name.find_first_of(",;") != std::string::npos) {
    throw UsageError(cat(excerpt(name), " has a comma or semicolon. Put spaces or tabs between ",
                         "the name and the extents, or the name in double quotes."));
  }
  return name;
}

/// Within brackets, refuses commas that may not be between two extents.
inline void check_commas(const std::string& extents, const std::string& name) {
  std::istringstream parts(extents);
  for (std::string part; std::getline(parts, part, ',');) {
    if (part.find_first_not_of(" \t") == std::string::npos && !parts.eof()) {
      throw UsageError(
          cat("the shape of ", excerpt(name), " has a comma with no extent before it."));
    }
  }
  if (extents.find(", ") == std::string::npos) return;
  for (std::size_t at = 0; (at = extents.find(',', at)) != std::string::npos;) {
    const std::string after = extents.substr(++at, 4);
    if (after.size() < 3 || !is_digits(after.substr(0, 3)) || is_digits(after.substr(3))) continue;
    throw UsageError(cat(excerpt(extents), " may have a thousands separator. Remove it, or put a ",
                         "space after every comma."));
  }
}

/// `64 3`, `64x3`, `[64, 3]`, `(64, 3)` or `torch.Size([64, 3])`. Commas need the brackets, since
/// `50,257` may be one number.
inline Shape parse_shape(std::string text, const std::string& name) {
  text.erase(std::min(text.find('#'), text.size()));
  text.erase(text.find_last_not_of(" \t") + 1);
  text.erase(0, text.find_first_not_of(" \t"));
  if (text.empty()) throw UsageError(cat(excerpt(name), " has no shape. A scalar's is []."));
  const auto unwrap = [&](std::string_view open, std::string_view close) {
    if (!text.starts_with(open) || !text.ends_with(close)) return false;
    text = text.substr(open.size(), text.size() - open.size() - close.size());
    check_commas(text, name);
    std::replace(text.begin(), text.end(), ',', ' ');
    return true;
  };
  if (!unwrap("torch.Size([", "])") && !unwrap("[", "]")) unwrap("(", ")");
  for (std::size_t i = 1; i + 1 < text.size(); ++i) {
    const bool between_digits = is_digits(std::string{text[i - 1], text[i + 1]});
    if (text[i] == 'x' && between_digits) text[i] = ' ';
  }
  replace_all(text, " x ", " ");

  Shape shape;
  std::istringstream words(text);
  for (std::string word; words >> word;) {
    // `1 024` is a number in groups of three, and not two extents.
    if (!is_digits(word) || (word.size() > 1 && word[0] == '0')) {
      throw UsageError(cat(excerpt(word), " is not an extent of ", excerpt(name),
                           ". Write plain whole numbers, as in 'fc.weight 1000 2048', and put a ",
                           "name with spaces in double quotes."));
    }
    if (shape.size() == limits::dimensions) {
      throw UsageError(cat("the shape is past the limit of ", limits::dimensions, " dimensions."));
    }
    if (std::from_chars(word.data(), word.data() + word.size(), shape.emplace_back()).ec !=
        std::errc()) {
      throw UsageError(cat("the extent ", excerpt(word), " is too large."));
    }
  }
  return shape;
}

/// Throws a `UsageError` with the path, the line and the cause.
inline std::vector<Parameter> parse_model(std::string text, const std::string& path) {
  constexpr std::string_view version_mark = "# gradsync-model ";
  constexpr std::size_t most_elements = limits::total_bytes / 2;
  replace_all(text, "\r\n", "\n");
  replace_all(text, "\r", "\n");
  // A byte order mark, and the no-break spaces of text that was copied from a page.
  for (const char* blank : {"\xef\xbb\xbf", "\xc2\xa0", "\xe2\x80\xaf"})
    replace_all(text, blank, " ");

  std::vector<Parameter> parameters;
  std::unordered_map<std::string, std::size_t> line_of;
  double elements = 0;
  std::istringstream lines(text);
  std::size_t number = 0;
  for (std::string whole; std::getline(lines, whole);) try {
      ++number;
      std::istringstream line(whole);
      if ((line >> std::ws).eof()) continue;
      if (line.peek() == '#') {
        std::string version;
        const auto start = static_cast<std::size_t>(line.tellg());
        if (whole.compare(start, version_mark.size(), version_mark) != 0) continue;
        line.ignore(std::ssize(version_mark)) >> version;
        if (!is_digits(version) || version == "1") continue;
        throw UsageError(cat("the format has version ", version, ", and this gradsync reads 1."));
      }
      const std::string name = read_name(line);
      std::string rest;
      std::getline(line, rest);
      parameters.push_back({name, parse_shape(rest, name)});
      if (const auto [first, is_new] = line_of.emplace(name, number); !is_new) {
        throw UsageError(cat(excerpt(name), " is on line ", first->second, " too."));
      }
      double count = 1;
      for (const std::int64_t extent : parameters.back().shape)
        count *= static_cast<double>(extent);
      elements += count;
      if (!(elements <= static_cast<double>(most_elements))) {
        throw UsageError(cat("the model is past the limit of ", most_elements, " elements."));
      }
    } catch (const UsageError& error) {
      throw UsageError(cat(quote(path), ", line ", number, ": ", error.what()));
    }
  if (elements == 0) throw UsageError(cat(quote(path), " has no parameter with any elements."));
  return parameters;
}

/// The bytes of a model file. It stops early on a checkpoint or another file that cannot be one.
inline std::string read_model_text(const std::string& path) {
  constexpr std::size_t most_mebibytes = 64;
  std::ifstream file(path, std::ios::binary);
  std::string text;
  for (std::string part(std::size_t{1} << 20U, ' '); file;) {
    file.read(part.data(), std::ssize(part));
    text.append(part, 0, static_cast<std::size_t>(file.gcount()));
    if (text.find('\0') != std::string::npos) {
      throw UsageError(cat(quote(path), " has zero bytes, as UTF-16 and checkpoints do. A model ",
                           "file is UTF-8 text, with a name and a shape on each line."));
    }
    if (text.size() > most_mebibytes << 20U) {
      throw UsageError(cat(quote(path), " is past the limit of ", most_mebibytes, " MiB."));
    }
  }
  if (!file.eof())
    throw UsageError(cat("cannot read ", quote(path), ": ", std::strerror(errno), "."));
  return text;
}

}  // namespace gradsync::detail::bench
