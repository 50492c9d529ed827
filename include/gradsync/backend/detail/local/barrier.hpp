#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "gradsync/backend/detail/departure.hpp"
#include "gradsync/backend/detail/local/futex.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// The shared state of a `Barrier`. All zeros is the initial state, and it holds no pointers, so it
/// may lie in memory that processes share.
struct alignas(64) BarrierState {
  enum State : std::uint32_t { open, closing, aborted, timed_out };

  std::atomic<std::uint32_t> futex_word;  ///< Incremented to wake the waiting ranks.
  std::atomic<std::uint32_t> sleepers;
  std::atomic<std::uint32_t> state;
  int aborted_by;  ///< With `reason`, written once, before `state` becomes `aborted`.
  std::array<char, 512> reason;
};

/// One rank's part of that state. It is one cache line, which the peers poll.
struct alignas(64) BarrierRankState {
  enum Answer : std::uint32_t { unknown, present, missing };

  std::atomic<std::uint32_t> reached;  ///< Barriers that this rank has reached.
  std::atomic<std::uint32_t> answer;   ///< Set once, by the first rank to time out.
  /// For the barrier's owner. What it writes before a barrier reaches the peers with `reached`.
  std::array<std::array<std::uint64_t, 2>, 2> messages;
};

/// A barrier for ranks that share memory, with a deadline, an abort and a roll call.
class Barrier {
 public:
  Barrier() = default;
  Barrier(BarrierState& shared, std::span<BarrierRankState> local_ranks, int local_rank) noexcept
      : shared_(&shared),
        ranks_(local_ranks),
        local_rank_(static_cast<std::size_t>(local_rank)),
        has_core_(local_ranks.size() <= std::thread::hardware_concurrency()) {}

  /// A rank that spins without a core of its own keeps the one that it waits for from running.
  void set_core_for_each_rank(bool has) noexcept { has_core_ = has; }

  /// Returns when every rank has called it.
  void wait(Watch& watch) {
    throw_if_closed();
    ranks_[local_rank_].reached.store(++reached_);
    std::size_t next = 0;  // the ranks before it have come
    const auto complete = [&] {
      while (next < ranks_.size() && (next == local_rank_ || !behind(ranks_[next], reached_)))
        ++next;
      return next == ranks_.size();
    };
    if (complete()) {
      if (shared_->sleepers.load() > 0) wake_waiters();
      return;
    }
    // A short wait is cheaper than a sleep. It does not yield, since that would give a whole time
    // slice to any busy thread, while a sleeper is woken at once. A communication thread spins
    // less, since it may share its core with backward.
    const std::chrono::microseconds spin(!has_core_ ? 0 : watch.on_caller_thread_ ? 200 : 20);
    for (const auto until = Clock::now() + spin; Clock::now() < until;) {
      if (complete()) return;
    }
    const Sleeper sleeper(shared_->sleepers);
    for (;;) {
      const std::uint32_t futex_word = shared_->futex_word.load();
      // Read first: a peer that aborts after this round must not fail it.
      const bool is_closed = closed();
      if (complete()) return;
      if (is_closed) throw_if_closed();
      watch.check();
      sleep_while(shared_->futex_word, futex_word);
    }
  }

  /// Fails every peer's waits with a `PeerError` that names `rank`, unless the barrier has failed.
  void abort(int rank, std::string_view reason) noexcept {
    if (!begin_closing()) return;
    shared_->aborted_by = rank;
    (void)reason.copy(shared_->reason.data(), shared_->reason.size() - 1);
    shared_->state.store(BarrierState::aborted);
    wake_waiters();
  }

  /// Fails every peer's waits with a `TimeoutError`. Returns the ranks that had not come to the
  /// barrier when the first rank gave up, so that all survivors name the same ones.
  std::vector<int> roll_call() {
    if (begin_closing()) {
      const bool waits = std::ranges::any_of(
          ranks_, [&](const BarrierRankState& other) { return behind(other, reached_); });
      for (BarrierRankState& other : ranks_) {
        other.answer.store(behind(other, reached_ + (waits ? 0 : 1)) &&
                                   &other != &ranks_[local_rank_]
                               ? BarrierRankState::missing
                               : BarrierRankState::present);
      }
      shared_->state.store(BarrierState::timed_out);
      wake_waiters();
    }
    const auto limit = Clock::now() + Seconds(0.5);
    while (!closed() && Clock::now() < limit) std::this_thread::yield();
    std::vector<int> missing;
    for (std::size_t s = 0; s < ranks_.size(); ++s) {
      if (ranks_[s].answer.load() == BarrierRankState::missing)
        missing.push_back(static_cast<int>(s));
    }
    return missing;
  }

  [[nodiscard]] bool closed() const noexcept {
    return shared_->state.load() > BarrierState::closing;
  }

  /// Who has aborted the barrier, if anyone.
  [[nodiscard]] std::optional<Departure> departure() const {
    if (shared_->state.load() != BarrierState::aborted) return std::nullopt;
    return Departure(shared_->aborted_by, shared_->reason.data());
  }

  void throw_if_closed() const {
    if (!closed()) return;
    if (const auto gone = departure()) throw gone->error();
    throw TimeoutError("the deadline passed on a peer");
  }

 private:
  /// Counts a rank among those that the last one to come must wake.
  struct Sleeper {
    explicit Sleeper(std::atomic<std::uint32_t>& all) noexcept : count(all) { ++count; }
    Sleeper(const Sleeper&) = delete;
    Sleeper& operator=(const Sleeper&) = delete;
    ~Sleeper() { --count; }
    std::atomic<std::uint32_t>& count;
  };

  /// Whether a rank has reached fewer barriers than `count`. The counts wrap around.
  static bool behind(const BarrierRankState& rank, std::uint32_t count) noexcept {
    return static_cast<std::int32_t>(rank.reached.load() - count) < 0;
  }

  bool begin_closing() noexcept {
    std::uint32_t expected = BarrierState::open;
    return shared_->state.compare_exchange_strong(expected, BarrierState::closing);
  }

  void wake_waiters() noexcept {
    shared_->futex_word.fetch_add(1);
    if (shared_->sleepers.load() > 0) wake_all(shared_->futex_word);
  }

  BarrierState* shared_ = nullptr;
  std::span<BarrierRankState> ranks_;
  std::size_t local_rank_ = 0;
  std::uint32_t reached_ = 0;  ///< So only one copy of a rank's `Barrier` may wait.
  bool has_core_ = false;
};

}  // namespace gradsync::detail
