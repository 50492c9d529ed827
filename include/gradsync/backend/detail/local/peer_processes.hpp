#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "gradsync/backend/detail/departure.hpp"
#include "gradsync/backend/detail/local/process.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// Notices when the process of a rank on this host ends. It asks the kernel, since a socket stays
/// open for as long as any forked child lives. A rank that it cannot see is never reported.
class PeerProcesses {
 public:
  PeerProcesses() = default;

  /// `ids` has every rank's, this one's included.
  PeerProcesses(std::span<const ProcessId> ids, int rank)
      : self_(ids[static_cast<std::size_t>(rank)]) {
    // Each rank starts with the one after it, so that together they soon have looked at all.
    for (std::size_t i = 1; i < ids.size(); ++i) {
      const std::size_t peer = (static_cast<std::size_t>(rank) + i) % ids.size();
      if (ids[peer].pid != self_.pid && ids[peer].visible_to(self_))
        peers_.push_back({static_cast<int>(peer), ids[peer]});
    }
    ended_.reserve(peers_.size());
  }

  /// Collective. `combine(words)` ORs words over the ranks.
  template <class Combine>
  static PeerProcesses gather(int rank, int size, Combine combine) {
    if (size == 1) return {};
    const ProcessId own = ProcessId::of_this_process();
    std::vector<std::uint64_t> words(3 * static_cast<std::size_t>(size));
    std::uint64_t* row = &words[3 * static_cast<std::size_t>(rank)];
    row[0] = own.scope;
    row[1] = own.pid;
    row[2] = own.started;
    combine(std::span(words));
    std::vector<ProcessId> ids;
    for (std::size_t i = 0; i < words.size(); i += 3)
      ids.push_back({words[i], words[i + 1], words[i + 2]});
    return {ids, rank};
  }

  /// The ranks that are known to have ended, in the order in which they were found. It is cheap
  /// enough for every turn of a wait: it looks at a few processes, ten times a second.
  std::span<const int> ended() noexcept {
    if (!peers_.empty() && Clock::now() > next_look_) look(16);
    return ended_;
  }

  /// The same after a look at all of them.
  std::span<const int> ended_by_now() noexcept {
    look(peers_.size());
    return ended_;
  }

  /// For a wait that began at `start`, and cannot tell whether a rank did its part before it ended.
  /// Throws `PeerError` if the wait outlasts such a rank by a second, unless `excused(rank)`.
  template <class Excused>
  void check(Clock::time_point start, Excused excused) {
    if (ended().empty() || Clock::now() - std::max(start, found_at_) < Seconds(1)) return;
    for (const int rank : ended_) {
      if (!excused(rank)) throw Departure{rank, Departure::process_ended}.error();
    }
  }
  void check(Clock::time_point start) {
    check(start, [](int /*rank*/) { return false; });
  }

  /// For a library's error whose cause may be a rank's end. Throws `PeerError` if one has ended.
  void throw_if_any_ended() {
    if (peers_.empty()) return;
    // A process closes its connections a moment before it has ended.
    if (ended_by_now().empty()) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    if (!ended_by_now().empty()) throw Departure{ended_.front(), Departure::process_ended}.error();
  }

 private:
  struct Peer {
    int rank = 0;
    ProcessId id;
    bool ended = false;
  };

  void look(std::size_t most) noexcept {
    const auto now = Clock::now();
    next_look_ = now + std::chrono::milliseconds(100);
    for (std::size_t i = 0; i < std::min(most, peers_.size()); ++i) {
      Peer& peer = peers_[cursor_++ % peers_.size()];
      if (peer.ended || !peer.id.has_ended(self_)) continue;
      peer.ended = true;
      ended_.push_back(peer.rank);
      found_at_ = now;
    }
  }

  ProcessId self_;
  std::vector<Peer> peers_;
  std::vector<int> ended_;
  std::size_t cursor_ = 0;
  Clock::time_point next_look_;
  Clock::time_point found_at_;
};

}  // namespace gradsync::detail
