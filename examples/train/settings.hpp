#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace train {

inline constexpr int most_ranks = 64;

enum class Wire : std::uint8_t { fp32, bf16, int8 };

/// The command line. `usage` describes each member.
struct Settings {
  std::string text;
  std::string trace;
  int ranks = 0;  ///< 0 if it was not given.
  int steps = 200;
  int batch = 240;
  Wire wire = Wire::fp32;
  bool main_grad = false;
  bool sharded = false;
  bool shared_memory = true;
  bool json = false;
  bool check = false;
  bool help = false;

  [[nodiscard]] int ranks_or(int usual) const { return ranks == 0 ? usual : ranks; }
};

/// A flag or a file that the user must change.
struct BadInput : std::runtime_error {
  using std::runtime_error::runtime_error;
};

extern const char* const usage;

/// Reads the arguments of the program that has `backend`. Throws `BadInput`.
Settings parse_settings(std::span<char* const> arguments, std::string_view backend);

/// A whole number from `least` to `most`. Throws `BadInput`, naming `what`.
int parse_number(std::string_view what, std::string_view text, int least, int most);

}  // namespace train
