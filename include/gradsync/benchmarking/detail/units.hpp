#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <string>

namespace gradsync::detail::bench {

inline std::string printed(const char* format, double value) {
  std::array<char, 400> text{};
  (void)std::snprintf(text.data(), text.size(), format, value);
  return text.data();
}

/// At least three digits, with no exponent.
inline std::string three_digits(double value) {
  const char* format = value < 1 ? "%.3f" : value < 10 ? "%.2f" : value < 100 ? "%.1f" : "%.0f";
  return printed(format, value);
}

inline std::string bytes_text(double bytes) {
  constexpr std::array units{" B", " KiB", " MiB", " GiB", " TiB", " PiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < units.size(); ++unit) bytes /= 1024;
  return (bytes == std::floor(bytes) ? printed("%.0f", bytes) : three_digits(bytes)) + units[unit];
}
inline std::string bytes_text(std::size_t bytes) { return bytes_text(static_cast<double>(bytes)); }

inline std::string seconds_text(double seconds) {
  if (seconds < 1e-3) return three_digits(1e6 * seconds) + " us";
  return seconds < 1 ? three_digits(1e3 * seconds) + " ms" : three_digits(seconds) + " s";
}

}  // namespace gradsync::detail::bench
