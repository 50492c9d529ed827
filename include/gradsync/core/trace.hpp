#pragma once

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradsync/core/watch.hpp"
#include "gradsync/detail/util/json.hpp"

namespace gradsync {

/// A timeline of arrivals, exchanges and waits, for Perfetto or chrome://tracing. Put it in
/// `Options::trace`. Any thread may use it. Times are the host's: on a GPU, use the NVTX ranges.
class Trace {
 public:
  using Time = detail::Clock::time_point;

  /// The rows of a rank.
  enum class Track : std::uint8_t { caller, arrivals, communication };

  /// Keeps the first `most_events` events.
  explicit Trace(std::size_t most_events = 1'000'000) : most_events_(most_events) {}

  [[nodiscard]] static Time now() noexcept { return detail::Clock::now(); }

  /// Adds a span that began at `begin` and ends now, such as the caller's own forward pass.
  void span(std::string_view name, int rank, std::uint64_t step, Time begin,
            Track track = Track::caller) {
    const Time end = now();
    const std::scoped_lock lock(mutex_);
    if (events_.size() == most_events_) {
      ++dropped_;
    } else {
      events_.push_back({std::string(name), rank, track, step, begin, end});
    }
  }

  /// The events in Chrome's JSON trace format, with one process for each rank.
  [[nodiscard]] std::string json() const {
    using detail::cat;
    const std::scoped_lock lock(mutex_);
    std::string text = cat(R"({"droppedEvents":)", dropped_, R"(,"traceEvents":[)");
    std::vector<int> named;
    for (const Event& event : events_) {
      if (&event != events_.data()) text += ',';
      if (std::find(named.begin(), named.end(), event.rank) == named.end()) {
        named.push_back(event.rank);
        text += label("process_name", event.rank, 0, cat("rank ", event.rank));
        int track = 0;
        for (const char* name : {"caller", "arrivals", "communication"}) {
          text += label("thread_name", event.rank, track++, name);
        }
      }
      text += cat("\n", R"({"ph":"X","name":)", detail::json_string(event.name), R"(,"pid":)",
                  event.rank, R"(,"tid":)", static_cast<int>(event.track), R"(,"ts":)",
                  microseconds(event.begin.time_since_epoch()), R"(,"dur":)",
                  microseconds(event.end - event.begin), R"(,"args":{"step":)", event.step, "}}");
    }
    return text + "\n]}\n";
  }

  /// One trace from what `json()` returned in several processes. Their times agree only if they ran
  /// on one host. Throws `UsageError` for any other text.
  [[nodiscard]] static std::string merge(std::span<const std::string> traces) {
    constexpr std::string_view head = R"({"droppedEvents":)";
    constexpr std::string_view middle = R"(,"traceEvents":[)";
    constexpr std::string_view tail = "\n]}\n";
    std::size_t dropped = 0;
    std::string events;
    for (const std::string& trace : traces) {
      std::size_t count = 0;
      std::string_view rest;
      if (trace.starts_with(head)) {
        const char* end = trace.data() + trace.size();
        rest = {std::from_chars(trace.data() + head.size(), end, count).ptr, end};
      }
      if (!rest.starts_with(middle) || !rest.ends_with(tail)) {
        throw UsageError(
            detail::cat("trace ", &trace - traces.data(), " is not from Trace::json."));
      }
      rest = rest.substr(middle.size(), rest.size() - middle.size() - tail.size());
      if (!events.empty() && !rest.empty()) events += ',';
      events += rest;
      dropped += count;
    }
    return detail::cat(head, dropped, middle, events, tail);
  }

 private:
  struct Event {
    std::string name;
    int rank;
    Track track;
    std::uint64_t step;
    Time begin;
    Time end;
  };

  static std::string label(const char* kind, int rank, int track, const std::string& name) {
    return detail::cat("\n", R"({"ph":"M","name":")", kind, R"(","pid":)", rank, R"(,"tid":)",
                       track, R"(,"args":{"name":")", name, R"("}},)");
  }

  // From integers, so that no locale can put a comma in it.
  static std::string microseconds(std::chrono::nanoseconds time) {
    return detail::cat(time.count() / 1000, ".",
                       std::to_string(1000 + (time.count() % 1000)).substr(1));
  }

  mutable std::mutex mutex_;
  std::vector<Event> events_;
  std::size_t most_events_;
  std::size_t dropped_ = 0;
};

}  // namespace gradsync
