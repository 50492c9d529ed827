#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "gradsync/core/errors.hpp"
#include "gradsync/detail/util/text.hpp"

namespace gradsync {

using Seconds = std::chrono::duration<double>;

/// How long to wait for other ranks, and whom to tell.
struct WaitOptions {
  /// The longest that one collective may take, the wait for the slowest rank included.
  Seconds deadline{600};
  /// A wait this long is logged. Zero means half the deadline, and at most a minute.
  Seconds stall_warning{0};
  /// Receives warnings, on any thread. If empty, they go to standard error.
  std::function<void(std::string_view)> log{};
  /// Polled on a caller's thread while it waits. Returning true aborts the group: for Ctrl-C.
  std::function<bool()> interrupted{};
};

namespace detail {

using Clock = std::chrono::steady_clock;

/// What a collective is for. It is turned into words only for a warning or an error.
struct Activity {
  static constexpr std::size_t no_bucket = ~std::size_t{0};
  static constexpr std::uint64_t no_step = ~std::uint64_t{0};
  const char* what = "set-up";
  std::uint64_t step = no_step;
  std::size_t bucket = no_bucket;
};

struct ChannelControl;
class Barrier;
class ExtraCheck;

}  // namespace detail

namespace backend {
class Channel;
}  // namespace backend

/// The deadline of one collective. A backend calls `check()` at least every 50 ms while it waits.
class Watch {
 public:
  explicit Watch(WaitOptions options = {}) : options_(std::move(options)) {
    if (options_.stall_warning <= Seconds::zero()) {
      options_.stall_warning = std::min(options_.deadline / 2, Seconds(60));
    }
  }

  /// Throws `TimeoutError` past the deadline, and `AbortedError` if this rank has given up.
  void check() {
    if (cancelled_.load(std::memory_order_relaxed)) throw AbortedError("this rank gave up");
    if (extra_check_ != nullptr) (*extra_check_)();
    const auto now = detail::Clock::now();
    if (on_caller_thread_ && options_.interrupted && now - polled_ > Seconds(0.05)) {
      polled_ = now;
      if (options_.interrupted()) throw AbortedError("the wait was interrupted");
    }
    const Seconds waited = now - start_;
    if (!warned_ && waited > options_.stall_warning) {
      warned_ = true;
      warn(detail::cat(describe_ ? describe_(activity_) : activity_.what,
                       ": still waiting for other ranks after ", waited.count(),
                       " s. The deadline is ", options_.deadline.count(), " s."));
    }
    if (waited > options_.deadline) throw TimeoutError("the deadline passed");
  }

  /// Starts the deadline again. The reducer does so before each collective.
  void restart() noexcept {
    start_ = detail::Clock::now();
    warned_ = false;
  }

  /// Sends a warning to the log.
  void warn(std::string_view message) const {
    const std::string text = detail::valid_text(message);
    if (options_.log) {
      options_.log(text);
    } else {
      (void)std::fprintf(stderr, "gradsync: %s\n", text.c_str());
    }
  }

  [[nodiscard]] const WaitOptions& options() const noexcept { return options_; }

  /// What the current collective is for. A backend that only queues work keeps this with the work,
  /// and passes it to `blame` before it throws for that work in a later call.
  [[nodiscard]] detail::Activity activity() const noexcept { return activity_; }
  void blame(detail::Activity activity) noexcept { activity_ = activity; }

 private:
  friend class backend::Channel;
  friend struct detail::ChannelControl;
  friend class detail::ExtraCheck;
  friend class detail::Barrier;

  WaitOptions options_;
  detail::Clock::time_point start_ = detail::Clock::now();
  detail::Clock::time_point polled_ = start_;
  detail::Activity activity_;
  std::function<std::string(const detail::Activity&)> describe_;
  const std::function<void()>* extra_check_ = nullptr;
  std::atomic<bool> cancelled_ = false;
  bool warned_ = false;
  bool on_caller_thread_ = true;
};

namespace detail {

/// While it lives, `Watch::check` also calls `check`, which may throw. So a backend can end the
/// waits of one that it wraps. A `check` that captures two pointers at most allocates nothing.
class ExtraCheck {
 public:
  ExtraCheck(Watch& watch, std::function<void()> check)
      : watch_(watch),
        check_(std::move(check)),
        outer_(std::exchange(watch.extra_check_, &both_)) {}
  ExtraCheck(const ExtraCheck&) = delete;
  ExtraCheck& operator=(const ExtraCheck&) = delete;
  ~ExtraCheck() { watch_.extra_check_ = outer_; }

 private:
  Watch& watch_;
  std::function<void()> check_;
  std::function<void()> both_ = [this] {
    if (outer_ != nullptr) (*outer_)();
    check_();
  };
  const std::function<void()>* outer_;
};

}  // namespace detail
}  // namespace gradsync
