#pragma once

#include "gradsync/channel.hpp"
#include "gradsync/core/trace.hpp"

namespace gradsync::detail {

/// Names a part of a step, while it lasts, for errors, the trace and the device's profiler.
class PhaseMarker {
 public:
  PhaseMarker(Channel& channel, Trace* trace, Activity activity)
      : channel_(channel), trace_(trace), activity_(activity) {
    channel.label(activity);
    channel.device().begin_range(activity.what);
  }
  PhaseMarker(const PhaseMarker&) = delete;
  PhaseMarker& operator=(const PhaseMarker&) = delete;

  ~PhaseMarker() {
    channel_.device().end_range();
    if (trace_ == nullptr) return;
    try {
      const bool bucket = activity_.bucket != Activity::no_bucket;
      trace_->span(bucket ? cat("bucket ", activity_.bucket) : activity_.what, channel_.rank(),
                   activity_.step, began_, Trace::Track::communication);
    } catch (...) {
      // With no memory for it, the event is lost and the step goes on.
    }
  }

  [[nodiscard]] Clock::time_point began() const noexcept { return began_; }

 private:
  Channel& channel_;
  Trace* trace_;
  Activity activity_;
  Clock::time_point began_ = Clock::now();
};

}  // namespace gradsync::detail
