#pragma once

#include <memory>
#include <vector>

#include "gradsync/core/view.hpp"

namespace gradsync {

/// A device's part in a graph that a framework captures, and then replays with no call of ours.
class GraphCapture {
 public:
  GraphCapture() = default;
  GraphCapture(const GraphCapture&) = delete;
  GraphCapture& operator=(const GraphCapture&) = delete;
  virtual ~GraphCapture() = default;

  [[nodiscard]] virtual bool is_capturing(Stream stream) const = 0;

  /// The device's work goes into the graph of `stream` until `leave`, and in each replay that
  /// stretch has the deadline. The result expires once the graph can no longer run.
  virtual std::weak_ptr<const void> enter(Stream stream) = 0;

  /// Returns what the graph needs kept alive.
  virtual std::vector<Owner> leave(Stream stream) = 0;
};

}  // namespace gradsync
