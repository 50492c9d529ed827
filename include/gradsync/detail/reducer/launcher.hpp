#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <utility>

#include "gradsync/detail/reducer/comm_thread.hpp"
#include "gradsync/detail/reducer/step_conclusion.hpp"

namespace gradsync::detail {

/// Launches a step's buckets in the plan's order, on the communication thread if there is one and
/// on the caller's otherwise. The caller holds the reducer's lock, except in the two waits.
class Launcher {
 public:
  Launcher(Parts& parts, unused::Any unused) : parts_(parts), protocol_(parts, std::move(unused)) {
    // A GPU's collectives only queue work, and one rank has nothing to wait for.
    if (parts.model.memory() == Memory::host && parts.channel.size() > 1) {
      lane_.emplace([this](std::size_t job) { run_on_lane(job); });
    }
  }

  [[nodiscard]] Protocol& protocol() noexcept { return protocol_; }
  [[nodiscard]] bool any_launched() const noexcept { return launched_ > 0; }

  /// Whether its bucket need not wait for this parameter.
  [[nodiscard]] bool ready(ParamId id) const noexcept {
    const Intake::Cell& cell = parts_.intake[id];
    if (cell.closed) return true;  // by an earlier piece
    if (cell.writing) return false;
    if (cell.stable) return cell.final || parts_.forecast.skipped(id);
    return parts_.forecast.ready(id);
  }

  /// The pieces of the buckets below `end` that have not been launched.
  template <class Visit>
  void for_each_waiting(std::size_t end, Visit visit) const {
    const auto active = parts_.schedule.active();
    for (std::size_t i = launched_; i < active.size() && active[i] < end; ++i) {
      for (const Piece& piece : parts_.schedule.plan()[active[i]]) visit(piece.id);
    }
  }

  /// The bucket that leaves next, if any is left.
  [[nodiscard]] std::optional<std::size_t> next() const noexcept {
    const auto active = parts_.schedule.active();
    return launched_ < active.size() ? std::optional(active[launched_]) : std::nullopt;
  }

  /// Whether the next bucket, which must exist, waits for nothing more.
  bool next_is_ready() noexcept {
    const std::size_t index = parts_.schedule.active()[launched_];
    const Bucket& bucket = parts_.schedule.plan()[index];
    const auto advance = [&] {
      while (cursor_ < bucket.size() && ready(bucket[cursor_].id)) ++cursor_;
      return cursor_ == bucket.size();
    };
    // A parameter that the cursor has passed may have been leased since, so a second pass confirms.
    if (advance()) {
      cursor_ = 0;
      if (advance()) return true;
    }
    parts_.report.buckets[index].held_by = bucket[cursor_].id;
    return false;
  }

  /// Launches the next bucket, ready or not.
  void launch_next(bool overlapped) {
    if (!overlapped) (void)next_is_ready();  // notes what held it back
    close_next(overlapped);
    if (lane_) lane_->post(launched_, false);
  }

  /// Launches each bucket that waits for nothing more. Over a step it looks at each piece about
  /// twice, whatever the number of calls.
  void launch_ready() {
    const auto active = parts_.schedule.active();
    const std::size_t before = launched_;
    while (launched_ < active.size() && next_is_ready()) close_next(true);
    if (lane_ && launched_ > before) lane_->post(launched_, false);
  }

  /// Launches the buckets below `end`, ready or not.
  void launch_below(std::size_t end) {
    const auto active = parts_.schedule.active();
    while (launched_ < active.size() && active[launched_] < end) close_next(true);
    if (lane_) lane_->post(launched_, false);
  }

  /// Launches the rest.
  void finish() {
    while (launched_ < parts_.schedule.active().size()) {
      (void)next_is_ready();  // notes what held it back
      close_next(false);
    }
    if (lane_) lane_->post(launched_, true);
  }

  /// Completes the step. Returns what `Protocol::conclude` does, and throws if the channel failed.
  std::exception_ptr await() {
    if (lane_) {
      await_lane();
    } else {
      run(Lane::conclusion);
    }
    parts_.channel.throw_if_failed();
    launched_ = cursor_ = 0;
    return std::exchange(verdict_, nullptr);
  }

  /// Waits until the communication thread, if there is one, has exchanged the launched buckets.
  void await_launched() {
    if (lane_) await_lane();
    parts_.channel.throw_if_failed();
  }

  /// Ends the communication thread without waiting for any peer.
  void stop() noexcept {
    parts_.channel.cancel();
    lane_.reset();
  }

 private:
  void close_next(bool overlapped) {
    const std::size_t index = parts_.schedule.active()[launched_];
    parts_.report.buckets[index].overlapped = overlapped;
    cursor_ = 0;
    const std::size_t job = launched_++;
    parts_.intake.close(parts_.schedule.plan()[index]);
    if (!lane_) {
      run(job);
      parts_.channel.throw_if_failed();
    }
  }

  void run(std::size_t job) noexcept {
    if (parts_.channel.failed()) return;
    try {
      if (job == Lane::conclusion) {
        verdict_ = protocol_.conclude();
      } else {
        protocol_.send(parts_.schedule.active()[job]);
      }
    } catch (...) {
      parts_.channel.fail(std::current_exception());
    }
  }

  void run_on_lane(std::size_t job) noexcept {
    parts_.channel.set_on_caller_thread(false);
    run(job);
    parts_.channel.set_on_caller_thread(true);
  }

  // The thread's own waits have deadlines, so this one needs none.
  void await_lane() {
    const auto& interrupted = parts_.options.wait.interrupted;
    try {
      while (!lane_->caught_up()) {
        if (interrupted && interrupted()) {
          throw AbortedError(cat("step ", parts_.declared.step,
                                 ": the wait was interrupted on rank ", parts_.channel.rank(), "."),
                             {parts_.declared.step, {parts_.channel.rank()}});
        }
      }
    } catch (...) {
      stop();
      parts_.channel.fail(std::current_exception());
      throw;
    }
  }

  Parts& parts_;
  Protocol protocol_;
  std::size_t launched_ = 0;  ///< Of the active buckets.
  std::size_t cursor_ = 0;    ///< The pieces of the next bucket before it were ready.
  std::exception_ptr verdict_;
  std::optional<Lane> lane_;
};

}  // namespace gradsync::detail
