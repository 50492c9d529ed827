#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

namespace gradsync::detail::autograd {

/// One forward pass of a wrapper. The hooks on its outputs own it, so it lives as its graph does.
struct ForwardPass {
  bool reduces = true;
  bool in_backward = false;  ///< A checkpoint or a hook has run it.
  std::atomic<bool> reached = false;
};

/// The forward passes that may still get a backward pass. Any thread may call.
class LiveForwards {
 public:
  std::shared_ptr<ForwardPass> add(bool reduces, bool in_backward) {
    auto forward = std::make_shared<ForwardPass>();
    forward->reduces = reduces;
    forward->in_backward = in_backward;
    const std::scoped_lock lock(mutex_);
    if (all_.size() == all_.capacity()) std::erase_if(all_, is_over);
    all_.emplace_back(forward);
    return forward;
  }

  [[nodiscard]] bool any() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(all_, is_over);
    return !all_.empty();
  }

  /// An update of the parameters makes their graphs useless.
  void clear() {
    const std::scoped_lock lock(mutex_);
    all_.clear();
  }

 private:
  static bool is_over(const std::weak_ptr<ForwardPass>& weak) {
    const auto forward = weak.lock();
    return !forward || forward->reached;
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<ForwardPass>> all_;
};

}  // namespace gradsync::detail::autograd
