#pragma once

// Linux grants more memory than it has, and kills the process that uses it. So ask first.

#include <algorithm>
#include <cstddef>
#include <fstream>
#include <limits>
#include <string>

#include "gradsync/benchmarking/detail/rows.hpp"

namespace gradsync::detail::bench {

/// The number after `key` in a file of words, or its first word if there is no key.
inline double number_in(const std::string& path, const std::string& key, double otherwise) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  double number = 0;
  return file >> number ? number : otherwise;
}

/// What this host can still give, within the limits of this process's control groups.
inline double available_bytes() {
  constexpr double unlimited = std::numeric_limits<double>::infinity();
  double bytes = 1024 * number_in("/proc/meminfo", "MemAvailable:", unlimited);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version_2 = line.starts_with("0::");
    if (!version_2 && line.find(":memory:") == std::string::npos) continue;
    for (std::string path = line.substr(line.find(':', line.find(':') + 1) + 1) + "/";
         !path.empty();) {
      path.erase(path.rfind('/'));
      const std::string files = cat("/sys/fs/cgroup", version_2 ? "" : "/memory", path, "/memory.");
      const double limit = number_in(files + (version_2 ? "max" : "limit_in_bytes"), "", unlimited);
      bytes =
          std::min(bytes, limit - number_in(files + "stat", version_2 ? "anon" : "total_rss", 0));
    }
  }
  return bytes;
}

/// About what one rank needs on the host: backward's gradients, the reducer's, the baseline's, and
/// what the wire keeps.
inline double bytes_needed(const Choices& choices, const Row& row) {
  const precision::Any precision = row.make_precision(choices);
  const WireTraits traits = precision.wire.traits();
  const std::size_t summed = size_of(precision.accumulation_type(choices.dtypes[row.dtype]));
  auto bytes = static_cast<double>(row.bytes + (2 * summed * row.elements));
  if (traits.error_feedback) bytes += 8 * static_cast<double>(row.elements);
  if (row.wire != "plain" || row.make_bucketing(choices).sharded()) {
    std::size_t bucket = row.bucket == 0 ? row.elements : 2 * row.bucket / summed;
    for (const Parameter& parameter : *row.model) {
      if (traits.whole_tensors) bucket = std::max(bucket, parameter.count());
    }
    bytes += 16 * static_cast<double>(std::min(bucket, row.elements));
  }
  return bytes;
}

/// Why the row does not fit, or nothing.
inline std::string memory_complaint(const Choices& choices, const Row& row, int ranks_here,
                                    double available) {
  const double needed = bytes_needed(choices, row) * ranks_here;
  if (needed <= available) return {};
  return cat(bytes_text(row.bytes), " of gradients need about ", bytes_text(needed),
             " of memory for ", ranks_here, " ranks on this host, which has ",
             bytes_text(available), " available. Use fewer ranks, or a part of the model.");
}

}  // namespace gradsync::detail::bench
