#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "gradsync/backend/detail/local/futex.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// What the ranks of a meeting share. All zeros is the initial state, and it holds no pointers, so
/// it may lie in memory that processes share.
struct alignas(64) MeetingRoom {
  enum State : std::uint32_t { open, closing, aborted, timed_out };

  std::atomic<std::uint32_t> arrived;
  std::atomic<std::uint32_t> completed;  ///< Barriers that everyone has reached.
  std::atomic<std::uint32_t> bell;       ///< Changes whenever sleepers should look again.
  std::atomic<std::uint32_t> sleepers;
  std::atomic<std::uint32_t> state;
  int culprit;  ///< With `reason`, written once, before `state` becomes `aborted`.
  std::array<char, 512> reason;
};

/// One rank's part of what a meeting shares.
struct alignas(64) MeetingSeat {
  enum Answer : std::uint32_t { unjudged, present, missing };

  std::atomic<std::uint32_t> reached;  ///< Barriers that this rank has reached.
  std::atomic<std::uint32_t> answer;   ///< Set once, by the first rank to time out.
};

/// A barrier for ranks that share memory, with a deadline, an abort and a roll call.
class Meeting {
 public:
  Meeting() = default;
  Meeting(MeetingRoom& room, std::span<MeetingSeat> seats, int seat) noexcept
      : room_(&room), seats_(seats), seat_(static_cast<std::size_t>(seat)) {}

  /// Returns when every rank has called it. `poll` is called with each look at the watch.
  template <class Poll>
  void barrier(Watch& watch, Poll poll) {
    throw_if_closed();
    const std::uint32_t before = seats_[seat_].reached.fetch_add(1);
    if (room_->arrived.fetch_add(1) + 1 == seats_.size()) {
      room_->arrived.store(0);
      room_->completed.store(before + 1);
      ring();
      return;
    }
    // A short wait is cheaper than a sleep. It does not yield, since that would give a whole time
    // slice to any busy thread, while a sleeper is woken at once.
    const auto spin_until = Clock::now() + std::chrono::microseconds(20);
    for (;;) {
      const std::uint32_t bell = room_->bell.load();
      // Read first: a peer that closes the room after this barrier must not fail it.
      const bool is_closed = closed();
      if (room_->completed.load() != before) return;
      if (is_closed) throw_if_closed();
      if (Clock::now() < spin_until) continue;
      watch.check();
      poll();
      room_->sleepers.fetch_add(1);
      sleep_while(room_->bell, bell);
      room_->sleepers.fetch_sub(1);
    }
  }
  void barrier(Watch& watch) {
    barrier(watch, [] {});
  }

  /// Fails every peer's waits with a `PeerError` that names `rank`, unless the room is closed.
  void abort(int rank, std::string_view reason) noexcept {
    if (!begin_closing()) return;
    room_->culprit = rank;
    (void)reason.copy(room_->reason.data(), room_->reason.size() - 1);
    room_->state.store(MeetingRoom::aborted);
    ring();
  }

  /// Fails every peer's waits with a `TimeoutError`. Returns the seats that had not come to the
  /// barrier when the first rank gave up, so that all survivors name the same ones.
  std::vector<int> roll_call() {
    if (begin_closing()) {
      const std::uint32_t completed = room_->completed.load();
      for (MeetingSeat& seat : seats_) {
        seat.answer.store(seat.reached.load() == completed && &seat != &seats_[seat_]
                              ? MeetingSeat::missing
                              : MeetingSeat::present);
      }
      room_->state.store(MeetingRoom::timed_out);
      ring();
    }
    const auto limit = Clock::now() + Seconds(0.5);
    while (!closed() && Clock::now() < limit) std::this_thread::yield();
    std::vector<int> missing;
    for (std::size_t s = 0; s < seats_.size(); ++s) {
      if (seats_[s].answer.load() == MeetingSeat::missing) missing.push_back(static_cast<int>(s));
    }
    return missing;
  }

  [[nodiscard]] bool closed() const noexcept { return room_->state.load() > MeetingRoom::closing; }

  void throw_if_closed() const {
    const std::uint32_t state = room_->state.load();
    if (state == MeetingRoom::timed_out) throw TimeoutError("the deadline passed on a peer");
    if (state == MeetingRoom::aborted) {
      throw PeerError(cat("rank ", room_->culprit, " left: ", room_->reason.data()),
                      {.ranks = {room_->culprit}});
    }
  }

 private:
  bool begin_closing() noexcept {
    std::uint32_t expected = MeetingRoom::open;
    return room_->state.compare_exchange_strong(expected, MeetingRoom::closing);
  }

  void ring() noexcept {
    room_->bell.fetch_add(1);
    if (room_->sleepers.load() > 0) wake_all(room_->bell);
  }

  MeetingRoom* room_ = nullptr;
  std::span<MeetingSeat> seats_;
  std::size_t seat_ = 0;
};

}  // namespace gradsync::detail
