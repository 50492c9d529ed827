#pragma once

#include <cstdint>
#include <mutex>
#include <utility>

namespace gradsync::detail::autograd {

/// What a backward pass is to a reducer.
enum class PassKind : std::uint8_t {
  step,
  accumulating,  ///< The user has asked for that with `no_sync`.
  local,         ///< It goes around the wrapper, and is this rank's own business.
};

/// The wrapper's outputs in a backward pass's graph.
enum class Outputs : std::uint8_t {
  none,
  accumulating,  ///< All come from forwards under `no_sync`, and no pass has reached them before.
  others,
};

/// Decides whether a backward pass reduces. As in PyTorch's DDP, `no_sync` takes effect in forward.
/// A pass with no forward since the last one goes by the switch as it stands. Any thread may call.
class SyncChoice {
 public:
  void note_forward(bool reduces) {
    const std::scoped_lock lock(mutex_);
    last_ = reduces ? Forward::reducing : Forward::accumulating;
    any_reducing_ |= reduces;
  }

  [[nodiscard]] bool had_forward() const {
    const std::scoped_lock lock(mutex_);
    return last_ != Forward::none;
  }

  bool take(bool switched_on, Outputs outputs) {
    const std::scoped_lock lock(mutex_);
    const bool any_reducing = std::exchange(any_reducing_, false);
    bool reduces = true;
    switch (std::exchange(last_, Forward::none)) {
      case Forward::reducing: break;
      case Forward::accumulating: reduces = switched_on && any_reducing; break;
      case Forward::none:
        reduces = switched_on && !(goes_by_forwards_ && outputs == Outputs::accumulating);
    }
    goes_by_forwards_ = switched_on && !reduces;
    return reduces;
  }

 private:
  enum class Forward : std::uint8_t { none, reducing, accumulating };

  mutable std::mutex mutex_;
  Forward last_ = Forward::none;
  bool any_reducing_ = false;
  /// The last pass accumulated outside `no_sync`, so the loop has only its forwards in there.
  bool goes_by_forwards_ = false;
};

}  // namespace gradsync::detail::autograd
