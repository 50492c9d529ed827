#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "gradsync/core/report.hpp"

namespace gradsync::detail {

inline std::string outcome_text(const StepReport& report) {
  switch (report.outcome) {
    case Outcome::reduced: return cat("reduced, total weight ", report.total_weight);
    case Outcome::no_weight: return "not reduced, since the ranks' weights sum to zero";
    case Outcome::all_joined: return "every rank is out of data";
    case Outcome::rejected: return "rejected";
    case Outcome::abandoned: break;
  }
  if (report.abandoned_by.empty()) return "abandoned";
  return cat("abandoned by ", rank_list(report.abandoned_by));
}

/// A step's report in words.
inline std::string explain(const StepReport& report, std::span<const Parameter> parameters) {
  const auto ms = [](Seconds time) {
    const auto hundredths = static_cast<long long>(time.count() * 1e5);
    return cat(static_cast<double>(hundredths) / 100, " ms");
  };
  const auto names = [&](const std::vector<ParamId>& ids) {
    return list(ids.size(), 16, [&](std::size_t i) { return quote(parameters[ids[i]].name); });
  };

  std::string text =
      cat("step ", report.step, ": ", outcome_text(report), ".\n  sent ", report.bytes_sent,
          " bytes; ", ms(report.hidden), " hidden; ", ms(report.exposed), " exposed, of which ",
          ms(report.waited), " waiting for other ranks.\n");
  bool held = false;
  for (std::size_t b = 0; b < report.buckets.size(); ++b) {
    const BucketReport& bucket = report.buckets[b];
    if (bucket.time == Seconds::zero()) {
      text += cat("  bucket ", b, ": left out, since no rank has used it lately.\n");
      continue;
    }
    text += cat("  bucket ", b, ": ", bucket.bytes_sent, " bytes in ", ms(bucket.time),
                bucket.overlapped ? ", launched in backward" : ", launched at finish");
    if (bucket.held_by) text += cat(", held by ", quote(parameters[*bucket.held_by].name));
    text += ".\n";
    held = held || (!bucket.overlapped && bucket.held_by);
  }
  if (held) {
    text += report.step == 0 ? "  The first step has no forecast, so its buckets wait for finish.\n"
                             : "  A bucket waited for finish. If you know that a parameter will "
                               "not come, call skip() for it.\n";
  }
  if (!report.late.empty()) {
    text += cat("  late: ", names(report.late),
                ". If that is usual, call expect() with their number of contributions.\n");
  }
  if (!report.unused.empty()) {
    text += cat("  unused: ", names(report.unused), ". If they are never used, freeze them.\n");
  }
  if (report.waited > report.exposed / 2 && report.waited > Seconds(0.001)) {
    text += "  Most of the exposed time went to a slower rank. Balance the ranks' work.\n";
  }
  return text;
}

}  // namespace gradsync::detail
