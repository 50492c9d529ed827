#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "gradsync/benchmarking/detail/rows.hpp"

namespace gradsync::detail::bench {

/// Interpolates between the two nearest values, of which there must be some.
inline double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  const double position = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  const std::size_t above = std::min(below + 1, values.size() - 1);
  return std::lerp(values[below], values[above], position - static_cast<double>(below));
}

inline double median(const std::vector<double>& values) { return quantile(values, 0.5); }

/// What was measured for a row. Each sample is the largest over the ranks, and times are seconds.
struct Result {
  Row row;
  int ranks = 0;
  std::string refusal{};  ///< Why it was not timed.
  std::vector<double> times{}, exposed{}, bytes_sent{}, baseline_times{};
  std::size_t buckets = 0;
  bool sharded = false;
  double error = 0;
  std::optional<double> tolerance{};  ///< None for a wire whose roundings are not known.
  std::string baseline{};
  std::size_t baseline_slice = 0;          ///< In bytes.
  std::optional<double> baseline_error{};  ///< None if it summed 16-bit values as fp32.

  [[nodiscard]] bool timed() const { return !times.empty(); }
  [[nodiscard]] bool wrong() const {
    return std::isinf(error) || (tolerance && error > *tolerance);
  }
  [[nodiscard]] double time() const { return median(times); }
  [[nodiscard]] double speedup() const { return median(baseline_times) / time(); }

  /// In GB/s, as nccl-tests defines them for an all-reduce and for a reduce-scatter.
  [[nodiscard]] double algbw() const { return static_cast<double>(row.bytes) / time() / 1e9; }
  [[nodiscard]] double busbw() const { return algbw() * (sharded ? 1 : 2) * (ranks - 1) / ranks; }
};

/// The fastest right row of each workload.
inline std::vector<const Result*> best_of(const std::vector<Result>& results) {
  std::vector<const Result*> best;
  for (const Result& result : results) {
    if (!result.timed() || result.wrong()) continue;
    if (best.empty() || best.back()->row.workload != result.row.workload) best.push_back(&result);
    if (result.time() < best.back()->time()) best.back() = &result;
  }
  return best;
}

}  // namespace gradsync::detail::bench
