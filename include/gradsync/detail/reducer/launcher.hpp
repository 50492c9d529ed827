#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <utility>

#include "gradsync/detail/reducer/comm_thread.hpp"
#include "gradsync/detail/reducer/head_starts.hpp"
#include "gradsync/detail/reducer/step_runner.hpp"

namespace gradsync::detail {

/// Decides when each bucket is ready, and launches the buckets in the plan's order: on the
/// communication thread if there is one and something can overlap, and on the caller's otherwise.
/// The caller holds the reducer's lock, except in the two waits.
class Launcher {
 public:
  Launcher(StepRunner& runner, Channel& channel, const Schedule& schedule, LocalGradients& local,
           const Forecast& forecast, const Declaration& declared, StepReport& report,
           const WaitOptions& wait)
      : runner_(runner),
        channel_(channel),
        schedule_(schedule),
        local_(local),
        forecast_(forecast),
        declared_(declared),
        report_(report),
        wait_(wait) {
    // A GPU's collectives only queue work, and one rank has nothing to wait for.
    if (channel.device().memory() == Memory::host && channel.size() > 1) {
      run_or_throw_on_all(channel, [&] {
        thread_.emplace([this](std::size_t job) {
          ChannelControl::set_on_caller_thread(channel_, false);
          run(job);
          ChannelControl::set_on_caller_thread(channel_, true);
        });
      });
    }
  }

  [[nodiscard]] bool any_launched() const noexcept { return launched_ > 0; }

  void require_no_launch(const char* call) const {
    if (!any_launched()) return;
    throw UsageError(cat("step ", declared_.step, ": ", call,
                         " must come before the step's first launch. Call it before backward."),
                     {declared_.step});
  }

  /// While on, contributions do not count as arrivals, and `launch_ready` does nothing.
  void set_accumulating(bool on) noexcept { accumulating_ = on; }
  [[nodiscard]] bool accumulating() const noexcept { return accumulating_; }

  /// Whether its bucket need not wait for this parameter.
  [[nodiscard]] bool ready(ParamId id) const noexcept {
    const LocalGradients::State& gradient = local_[id];
    if (gradient.launched()) return true;  // by an earlier piece
    if (gradient.leased()) return false;
    if (!gradient.stable()) return forecast_.ready(id);
    return gradient.place == LocalGradients::Place::declared_final || forecast_.skipped(id);
  }

  /// Calls `visit(id)` for each piece of the buckets below `end` that have not been launched.
  template <class Visit>
  void for_each_waiting(std::size_t end, Visit visit) const {
    const auto active = schedule_.active();
    for (std::size_t i = launched_; i < active.size() && active[i] < end; ++i) {
      for (const Piece& piece : schedule_.plan()[active[i]]) visit(piece.id);
    }
  }

  /// The bucket that leaves next, if any is left.
  [[nodiscard]] std::optional<std::size_t> next() const noexcept {
    const auto active = schedule_.active();
    return launched_ < active.size() ? std::optional(active[launched_]) : std::nullopt;
  }

  /// The size of that bucket, or 0.
  [[nodiscard]] std::size_t next_bytes() const noexcept {
    const auto bucket = next();
    return bucket ? schedule_[*bucket].shape.count * size_of(schedule_[*bucket].shape.dtype) : 0;
  }

  /// Whether a bucket is left, and waits for nothing more. Otherwise it reports what holds it back.
  bool next_is_ready() noexcept {
    const auto index = next();
    if (!index) return false;
    const Bucket& bucket = schedule_.plan()[*index];
    const auto advance = [&] {
      while (cursor_ < bucket.size() && ready(bucket[cursor_].id)) ++cursor_;
      return cursor_ == bucket.size();
    };
    // A parameter that the cursor has passed may have been leased since, so a second pass confirms.
    if (advance()) {
      cursor_ = 0;
      if (advance()) return true;
    }
    report_.buckets[*index].held_by = bucket[cursor_].id;
    return false;
  }

  /// Launches each bucket that waits for nothing more. Over a step it looks at each piece about
  /// twice, whatever the number of calls.
  void launch_ready() {
    const std::size_t before = launched_;
    while (!accumulating_ && next_is_ready()) launch_next(true);
    if (!thread_ || launched_ == before) return;
    const bool wakes = head_starts_.worth_a_thread(before, schedule_.active().size());
    wakes ? post(false) : thread_->post_quietly(launched_);
  }

  /// Launches the buckets below `end`, ready or not.
  void launch_below(std::size_t end, bool overlapped) {
    while (next().value_or(end) < end) launch_next(overlapped);
    if (thread_) post(false);
  }

  /// Launches the rest, and lets the step conclude. With `waits`, `await_conclusion` comes next, so
  /// that it may do the work.
  void finish(bool waits) {
    head_starts_.end_step(declared_.finish_began);
    while (next()) launch_next(false);
    ChannelControl::set_reserved(channel_, true);
    if (!thread_) return;
    if (waits) taken_over_ = thread_->take_over();
    if (!taken_over_) post(true);
  }

  /// Completes the step. Returns what `StepRunner::conclude` does, and throws if the channel
  /// failed.
  std::exception_ptr await_conclusion() {
    if (const auto done = std::exchange(taken_over_, std::nullopt); done && thread_) {
      thread_->run_rest(*done, launched_, [this](std::size_t job) { run(job); });
    } else {
      if (!thread_) run(CommThread::conclusion);
      await_thread();
    }
    channel_.throw_if_failed();
    launched_ = cursor_ = 0;
    ChannelControl::set_reserved(channel_, false);
    return std::exchange(rejection_, nullptr);
  }

  /// Hands the communication thread all that has been launched. `await_thread` may follow.
  void flush() {
    if (thread_ && launched_ > 0) post(false);
  }

  /// Waits until the communication thread, if there is one, has run all that it was given. The
  /// thread's own waits have deadlines, so this one needs none.
  void await_thread() {
    try {
      while (thread_ && !thread_->caught_up()) {
        if (!wait_.interrupted || !wait_.interrupted()) continue;
        throw AbortedError(cat("step ", declared_.step, ": the wait was interrupted on rank ",
                               channel_.rank(), "."),
                           {declared_.step, {channel_.rank()}});
      }
    } catch (...) {
      stop();
      channel_.fail(std::current_exception());
      throw;
    }
    ChannelControl::throw_unless_deferred(channel_);
  }

  /// Ends the communication thread without waiting for any peer.
  void stop() noexcept {
    ChannelControl::cancel(channel_);
    thread_.reset();
  }

 private:
  void post(bool conclude) { thread_->post(launched_, conclude); }

  void launch_next(bool overlapped) {
    if (!overlapped) (void)next_is_ready();  // notes what held it back
    const std::size_t index = schedule_.active()[launched_];
    report_.buckets[index].overlapped = overlapped;
    cursor_ = 0;
    const std::size_t job = launched_++;
    ChannelControl::set_reserved(channel_, true);
    local_.launch(schedule_.plan()[index]);
    if (!thread_) {
      run(job);
      ChannelControl::throw_unless_deferred(channel_);
    }
  }

  void run(std::size_t job) noexcept {
    if (channel_.failed()) return;
    ChannelControl::set_sender(channel_, std::this_thread::get_id());
    try {
      if (job == CommThread::conclusion) {
        rejection_ = runner_.conclude();
      } else {
        runner_.send(schedule_.active()[job]);
      }
    } catch (...) {
      channel_.fail(std::current_exception());
    }
    ChannelControl::set_sender(channel_, {});
  }

  StepRunner& runner_;
  Channel& channel_;
  const Schedule& schedule_;
  LocalGradients& local_;
  const Forecast& forecast_;
  const Declaration& declared_;
  StepReport& report_;
  const WaitOptions& wait_;
  std::size_t launched_ = 0;  ///< How many of the active buckets have left.
  std::size_t cursor_ = 0;    ///< The next bucket's pieces before this one were ready.
  bool accumulating_ = false;
  std::exception_ptr rejection_;
  HeadStarts head_starts_;
  std::optional<std::size_t> taken_over_;  ///< The first job that the caller's thread runs.
  std::optional<CommThread> thread_;
};

}  // namespace gradsync::detail
