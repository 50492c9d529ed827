#pragma once

// The format gradsync-benchmark, version 1. docs/benchmarking.md lists its keys.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/benchmarking/detail/result.hpp"
#include "gradsync/detail/util/json.hpp"
#include "gradsync/version.hpp"

namespace gradsync::detail::bench {

inline std::string json_number(std::optional<double> value) {
  return value && std::isfinite(*value) ? printed("%.15g", *value) : "null";
}

inline std::string json_text(const std::string& text) {
  return text.empty() ? "null" : json_string(text);
}

/// The members of an object, from keys and values that are JSON already.
inline std::string json_members(
    std::initializer_list<std::pair<const char*, std::string>> members) {
  std::string text;
  for (const auto& [key, value] : members)
    text += cat(text.empty() ? "\"" : ", \"", key, "\": ", value);
  return text;
}

inline std::string json_times(const std::vector<double>& times) {
  return cat("{",
             json_members({{"median", json_number(median(times))},
                           {"p10", json_number(quantile(times, 0.1))},
                           {"p90", json_number(quantile(times, 0.9))}}),
             "}");
}

inline std::string json_row(const Result& result, bool best) {
  const Row& row = result.row;
  const std::string what = json_members({
      {"bytes", cat(row.bytes)},
      {"elements", cat(row.elements)},
      {"tensors", cat(row.model->size())},
      {"backend", json_text(row.backend)},
      {"dtype", json_text(row.dtype)},
      {"bucketing", json_text(row.bucketing)},
      {"bucket_bytes", row.bucket == 0 ? "null" : cat(row.bucket)},
      {"precision", json_text(row.precision)},
      {"wire", json_text(row.wire)},
      {"unused", json_text(row.unused)},
      {"way", json_text(row.way)},
      {"status", json_text(!result.timed()  ? "refused"
                           : result.wrong() ? "wrong"
                                            : "ok")},
      {"best", best ? "true" : "false"},
  });
  if (!result.timed()) return cat("{", what, ", \"reason\": ", json_text(result.refusal), "}");
  const std::string baseline = json_members({
      {"name", json_text(result.baseline)},
      {"slice_bytes", cat(result.baseline_slice)},
      {"seconds", json_times(result.baseline_times)},
      {"error", json_number(result.baseline_error)},
  });
  const std::string figures = json_members({
      {"steps", cat(result.times.size())},
      {"buckets", cat(result.buckets)},
      {"seconds", json_times(result.times)},
      {"exposed_seconds", json_times(result.exposed)},
      {"algbw", json_number(result.algbw())},
      {"busbw", json_number(result.busbw())},
      {"bytes_sent", json_number(median(result.bytes_sent))},
      {"error", json_number(result.error)},
      {"baseline", cat("{", baseline, "}")},
      {"speedup", json_number(result.speedup())},
  });
  return cat("{", what, ", ", figures, "}");
}

/// The rows that have been timed or refused so far.
inline std::string json_of(const Flags& flags, const std::vector<Result>& results, bool complete) {
  const std::vector<const Result*> best = best_of(results);
  std::string rows;
  for (const Result& result : results) {
    if (!result.timed() && result.refusal.empty()) continue;
    rows += cat(rows.empty() ? "\n " : ",\n ",
                json_row(result, std::count(best.begin(), best.end(), &result) > 0));
  }
  const std::string members = json_members({
      {"format", json_text("gradsync-benchmark")},
      {"version", "1"},
      {"gradsync", json_text(cat(GRADSYNC_VERSION_MAJOR, ".", GRADSYNC_VERSION_MINOR, ".",
                                 GRADSYNC_VERSION_PATCH))},
      {"complete", complete ? "true" : "false"},
      {"ranks", cat(results.front().ranks)},
      {"model", json_text(flags.model)},
      {"backward_seconds", json_number(flags.backward.count())},
      {"rows", cat("[", rows, "\n]")},
  });
  return cat("{", members, "}\n");
}

}  // namespace gradsync::detail::bench
