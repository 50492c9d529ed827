#pragma once

// The C functions that show the last step's report.

#include <cstdint>
#include <limits>
#include <optional>

#include "gradsync/c_api/reducer_handle.hpp"

namespace gradsync::detail::c {

inline const StepReport& last_report(const gradsync_reducer& handle) {
  if (!handle.has_report) throw UsageError("no step has ended yet. Call gradsync_finish first.");
  return handle.reducer.report();
}

inline void require_index(const char* what, std::size_t index, std::size_t count) {
  if (index < count) return;
  throw UsageError(
      cat("there is no ", what, " ", index, ": the last step's report has ", count, "."));
}

extern "C" {

gradsync_status gradsync_get_report(const gradsync_reducer* reducer, gradsync_report* report) {
  return status_of([&] {
    fill_struct(report, [&] {
      const StepReport& last = last_report(required(reducer, "reducer"));
      return gradsync_report{.struct_size = 0,
                             .step = last.step,
                             .outcome = static_cast<int>(last.outcome),
                             .replanned = last.replanned ? 1 : 0,
                             .total_weight = last.total_weight,
                             .bytes_sent = last.bytes_sent,
                             .exposed_seconds = last.exposed.count(),
                             .hidden_seconds = last.hidden.count(),
                             .waited_seconds = last.waited.count(),
                             .unused = last.unused.data(),
                             .unused_count = last.unused.size(),
                             .late = last.late.data(),
                             .late_count = last.late.size(),
                             .abandoned_by = last.abandoned_by.data(),
                             .abandoned_count = last.abandoned_by.size(),
                             .joined = last.joined.data(),
                             .joined_count = last.joined.size(),
                             .bucket_count = last.buckets.size(),
                             .last_rank_with_data = reducer->last_rank_with_data};
    });
  });
}

gradsync_status gradsync_get_bucket(const gradsync_reducer* reducer, size_t index,
                                    gradsync_bucket_report* bucket) {
  return status_of([&] {
    const StepReport& last = last_report(required(reducer, "reducer"));
    require_index("bucket", index, last.buckets.size());
    const BucketReport& one = last.buckets[index];
    fill_struct(bucket, [&] {
      return gradsync_bucket_report{0, one.bytes_sent, one.time.count(), one.overlapped ? 1 : 0,
                                    one.held_by ? static_cast<std::int64_t>(*one.held_by) : -1};
    });
  });
}

gradsync_status gradsync_get_metric(const gradsync_reducer* reducer, size_t index, double* value,
                                    int* given) {
  return status_of([&] {
    const StepReport& last = last_report(required(reducer, "reducer"));
    require_index("metric", index, last.metrics.size());
    const std::optional<double>& metric = last.metrics[index];
    required(value, "value") = metric.value_or(std::numeric_limits<double>::quiet_NaN());
    if (given != nullptr) *given = metric ? 1 : 0;
  });
}

gradsync_status gradsync_explain(gradsync_reducer* reducer, const char** text) {
  return on_reducer(reducer, [&](const ReducerBase& on) {
    required(text, "text");
    last_report(*reducer);
    reducer->text = on.explain();
    *text = reducer->text.c_str();
  });
}

gradsync_status gradsync_trace_json(gradsync_reducer* reducer, const char** json) {
  return status_of([&] {
    required(json, "json");
    const auto& trace = required(reducer, "reducer").trace;
    if (!trace) throw UsageError("this reducer keeps no trace. Set 'trace' in its options.");
    reducer->text = trace->json();
    *json = reducer->text.c_str();
  });
}

}  // extern "C"
}  // namespace gradsync::detail::c
