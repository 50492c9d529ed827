#pragma once

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstddef>
#include <cstdlib>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "gradsync/benchmarking/detail/choices.hpp"

namespace gradsync::detail::bench {

struct Flags {
  std::string model;
  std::vector<std::size_t> sizes;
  std::vector<std::size_t> buckets;
  bool sweep = false;
  int ranks = 0;  ///< 0 if it is not given, as `steps` is.
  int steps = 0;
  Seconds backward{0};
  std::string json;
  bool help = false;
  std::map<std::string, std::vector<std::string>> chosen;  ///< By the flag of a menu.
  std::vector<std::string> for_google_benchmark;
};

inline std::string help_text(const Choices& choices) {
  std::string text =
      "  --model FILE      time a step of these parameters: a name and a shape on each line\n"
      "  --sizes LIST      or of one tensor of each size, such as 16K,1M,100M (the default)\n"
      "  --sweep           sizes from 1K to 1G, or with --model, buckets from 256K to 256M\n"
      "  --ranks N         how many ranks\n"
      "  --bucket LIST     bucket sizes (default 25M)\n"
      "  --backward MS     play a backward pass of so many milliseconds, by sleeping\n"
      "  --steps N         timed steps a row (default: 9 or more, and half a second)\n"
      "  --json FILE       also write the table as JSON\n"
      "  --benchmark_...   Google Benchmark's flags, such as --benchmark_filter=REGEX\n"
      "Each of these takes a list with commas, or 'all'. Every combination is a row.\n";
  for (const Names* menu : choices.menus()) {
    const auto& defaults = menu->defaults;
    text += cat("  --", menu->flag, std::string(16 - menu->flag.size(), ' '), menu->listed(),
                " (default ", list(defaults.size(), 99, [&](std::size_t i) { return defaults[i]; }),
                ")\n");
  }
  return text;
}

/// A number of digits and at most one point, or NaN.
inline double decimal(const std::string& text) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  const bool plain = text.find_first_not_of("0123456789.") == std::string::npos;
  return plain && !text.empty() && *end == '\0' ? value : std::nan("");
}

inline int whole_number(const std::string& flag, const std::string& text, int most) {
  const double value = text.find('.') == std::string::npos ? decimal(text) : 0;
  if (!(value >= 1 && value <= most)) {
    throw UsageError(
        cat(flag, " needs a whole number from 1 to ", most, ", not ", quote(text), "."));
  }
  return static_cast<int>(value);
}

/// K, M and G are powers of 1,024, also with B or iB after them.
inline std::size_t byte_count(const std::string& flag, const std::string& text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  std::string unit;
  for (const unsigned char letter : text.substr(digits)) {
    if (letter != ' ') unit += static_cast<char>(std::toupper(letter));
  }
  double scale = unit.empty() || unit == "B" ? 1 : 0;
  double power = 1;
  for (const std::string prefix : {"K", "M", "G", "T"}) {
    power *= 1024;
    if (unit == prefix || unit == prefix + "B" || unit == prefix + "IB") scale = power;
  }
  const double bytes = decimal(text.substr(0, digits)) * scale;
  // A bare number as small as this is more likely to mean mebibytes.
  if (!(bytes >= (unit.empty() ? 1024 : 8) && bytes <= static_cast<double>(limits::total_bytes))) {
    throw UsageError(
        cat(flag, " needs sizes from 8B to 64T, such as 16K or 25M, not ", quote(text), "."));
  }
  return static_cast<std::size_t>(bytes);
}

template <class Item>
void add_once(std::vector<Item>& items, const Item& item) {
  if (std::count(items.begin(), items.end(), item) == 0) items.push_back(item);
}

inline void set_flag(Flags& flags, const Choices& choices, const std::string& flag,
                     const std::string& value) {
  std::vector<std::string> items;
  std::istringstream parts(value);
  for (std::string item; std::getline(parts >> std::ws, item, ',');) items.push_back(item);
  const auto menus = choices.menus();
  const auto menu = std::find_if(menus.begin(), menus.end(),
                                 [&](const Names* names) { return "--" + names->flag == flag; });
  const auto known = {"--model",    "--json",  "--ranks", "--steps",
                      "--backward", "--sizes", "--bucket"};
  if (menu == menus.end() && std::count(known.begin(), known.end(), flag) == 0) {
    throw UsageError(cat("unknown argument ", quote(flag), ". --help lists the flags."));
  }
  if (items.empty() || value.starts_with("--")) throw UsageError(cat(flag, " needs a value."));

  if (flag == "--model") {
    if (!flags.model.empty()) throw UsageError("--model takes one file. Run once for each.");
    flags.model = value;
  } else if (flag == "--json") {
    flags.json = value;
  } else if (flag == "--ranks") {
    flags.ranks = whole_number(flag, value, limits::ranks);
  } else if (flag == "--steps") {
    flags.steps = whole_number(flag, value, 1'000'000);
  } else if (flag == "--backward") {
    flags.backward = Seconds(decimal(value) / 1e3);
    if (!(flags.backward.count() <= 60)) {
      throw UsageError(cat(flag, " needs milliseconds from 0 to 60000, not ", quote(value), "."));
    }
  } else if (menu == menus.end()) {
    for (const std::string& item : items) {
      add_once(flag == "--sizes" ? flags.sizes : flags.buckets, byte_count(flag, item));
    }
  } else {
    for (const std::string& item : value == "all" ? (*menu)->all : items) {
      if (value == "all" && starts_own_ranks(item) && *menu == &choices.backends) continue;
      add_once(flags.chosen[(*menu)->flag], (*menu)->all[(*menu)->index_of(item)]);
    }
  }
}

/// Throws `UsageError`.
inline Flags parse_flags(const Choices& choices, const std::vector<std::string>& words) {
  Flags flags;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    if (word == "--help" || word == "-h") {
      flags.help = true;
    } else if (word == "--sweep") {
      flags.sweep = true;
    } else if (word.starts_with("--benchmark_")) {
      flags.for_google_benchmark.push_back(word);
    } else if (word.starts_with("--sweep=")) {
      throw UsageError("--sweep takes no value. Choose sizes with --sizes or --bucket.");
    } else if (const std::size_t equals = word.find('='); equals != std::string::npos) {
      set_flag(flags, choices, word.substr(0, equals), word.substr(equals + 1));
    } else {
      set_flag(flags, choices, word, ++i < words.size() ? words[i] : "");
    }
  }
  for (const Names* menu : choices.menus()) flags.chosen.try_emplace(menu->flag, menu->defaults);
  if (!flags.model.empty() && !flags.sizes.empty()) {
    throw UsageError("give --model or --sizes, and not both.");
  }
  const auto& backends = flags.chosen.at("backend");
  for (const std::string& name : backends) {
    if (starts_own_ranks(name) && backends.size() > 1) {
      throw UsageError(
          cat("--backend ", name, " starts its own ranks, so it needs a run of its own."));
    }
  }
  return flags;
}

}  // namespace gradsync::detail::bench
