#pragma once

#include <vector>

#include "gradsync/core/device.hpp"

namespace gradsync::detail {

/// Orders the callers' streams against the communication stream, with device events.
///
/// Between steps one stream, the owner, has the last work on the gradients. In a step, each stream
/// waits for the owner before it first touches them, and the communication stream waits for each
/// stream that has written.
class StreamOrder {
 public:
  StreamOrder(Device& device, Stream communication)
      : device_(device), communication_(communication), owner_(communication) {
    seen_.reserve(16);
  }

  void order(Stream first, Stream then) {
    if (first != then) device_.order(first, then);
  }

  /// Between steps: makes `stream` the owner, after the work of the one before.
  void hand_to(Stream stream) {
    order(owner_, stream);
    owner_ = stream;
  }

  /// Between steps: runs `work`, which queues on the communication stream, after what is queued on
  /// `stream` and before what will be.
  template <class Work>
  void communicate(Stream stream, Work work) {
    hand_to(stream);
    hand_to(communication_);
    work();
    hand_to(stream);
  }

  /// In a step: work on the gradients is about to be queued on `stream`, or has just been.
  void use(Stream stream) {
    for (Seen& seen : seen_) {
      if (seen.stream == stream) {
        seen.ahead = true;
        return;
      }
    }
    order(owner_, stream);
    seen_.push_back({stream, true});
  }

  /// Makes the communication stream wait for all such work.
  void catch_up() {
    if (seen_.empty()) use(communication_);  // any other stream has waited for the owner already
    for (Seen& seen : seen_) {
      if (seen.ahead) order(seen.stream, communication_);
      seen.ahead = false;
    }
  }

  /// The step's last work is on the communication stream.
  void end_step() noexcept {
    seen_.clear();
    owner_ = communication_;
  }

 private:
  struct Seen {
    Stream stream;
    bool ahead;  ///< It has work that the communication stream does not wait for yet.
  };

  Device& device_;
  Stream communication_;
  Stream owner_;
  std::vector<Seen> seen_;
};

}  // namespace gradsync::detail
