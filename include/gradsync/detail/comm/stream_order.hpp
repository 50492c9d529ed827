#pragma once

#include <vector>

#include "gradsync/core/device.hpp"

namespace gradsync::detail {

/// Orders the callers' streams against the communication stream.
///
/// Between steps the gradients belong to one stream, their home. In a step, each stream waits for
/// the home before it first touches them, and communication waits for each stream that has written.
class StreamOrder {
 public:
  StreamOrder(Device& device, Stream communication)
      : device_(device), communication_(communication), home_(communication) {
    seen_.reserve(16);
  }

  void order(Stream first, Stream then) {
    if (first != then) device_.order(first, then);
  }

  /// Between steps: work on the gradients goes on on `stream`.
  void move_home(Stream stream) {
    order(home_, stream);
    home_ = stream;
  }

  /// In a step: work on the gradients is about to be queued on `stream`, or has just been.
  void use(Stream stream) {
    for (Seen& seen : seen_) {
      if (seen.stream == stream) {
        seen.ahead = true;
        return;
      }
    }
    order(home_, stream);
    seen_.push_back({stream, true});
  }

  /// Makes the communication stream wait for all such work.
  void catch_up() {
    if (seen_.empty()) use(communication_);  // any other stream has waited for the home already
    for (Seen& seen : seen_) {
      if (seen.ahead) order(seen.stream, communication_);
      seen.ahead = false;
    }
  }

  /// The step's last work is on the communication stream.
  void end_step() noexcept {
    seen_.clear();
    home_ = communication_;
  }

 private:
  struct Seen {
    Stream stream;
    bool ahead;  ///< It has work that the communication stream does not wait for yet.
  };

  Device& device_;
  Stream communication_;
  Stream home_;
  std::vector<Seen> seen_;
};

}  // namespace gradsync::detail
