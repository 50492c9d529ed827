#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/local/barrier.hpp"
#include "gradsync/backend/detail/local/peer_processes.hpp"

namespace gradsync::detail {

/// How far each rank of a host has come, and whether it is still there. A rank that is gone fails
/// just the collectives that it had not completed.
class Attendance {
 public:
  static std::size_t bytes(std::size_t local_ranks) noexcept {
    return sizeof(Header) + (local_ranks * sizeof(Entry));
  }

  /// `memory` is shared and zeroed. `ranks` are those of this host, ascending.
  Attendance(void* memory, Barrier barrier, std::span<const int> ranks, std::size_t local_rank,
             PeerProcesses processes)
      : header_(static_cast<Header*>(memory)),
        entries_(reinterpret_cast<Entry*>(header_ + 1), ranks.size()),
        ranks_(ranks.begin(), ranks.end()),
        local_rank_(local_rank),
        barrier_(barrier),
        processes_(std::move(processes)) {}
  Attendance(const Attendance&) = delete;
  Attendance& operator=(const Attendance&) = delete;
  ~Attendance() { leave(ranks_[local_rank_], Departure::destroyed); }

  void count_collective() noexcept { entries_[local_rank_].completed.fetch_add(1); }

  /// Takes this rank out, and closes the barrier in the name of the rank that is at fault.
  void leave(int at_fault, std::string_view reason) noexcept {
    barrier_.abort(at_fault, reason);
    entries_[local_rank_].gone.store(true);
  }

  /// Throws if a rank is gone without having completed the collective that this one is in.
  void check() {
    for (const int rank : processes_.ended()) {
      const auto found = std::lower_bound(ranks_.begin(), ranks_.end(), rank);
      if (found == ranks_.end() || *found != rank) continue;
      Entry& entry = entries_[static_cast<std::size_t>(found - ranks_.begin())];
      if (!needed(entry)) continue;
      barrier_.abort(rank, Departure::process_ended);
      entry.gone.store(true);
    }
    if (!barrier_.closed()) return;
    for (const Entry& entry : entries_) {
      if (entry.gone.load() && needed(entry)) barrier_.throw_if_closed();
    }
  }

  /// The rank in whose name the barrier was closed, if it was.
  [[nodiscard]] std::optional<Departure> cause() const { return barrier_.departure(); }

  /// Notes that the other hosts are being told of a failure. Returns whether they were already.
  bool announce() noexcept { return header_->announced.exchange(true); }

 private:
  struct alignas(64) Header {
    std::atomic<bool> announced;
  };
  struct alignas(64) Entry {
    std::atomic<std::uint64_t> completed;
    std::atomic<bool> gone;
  };

  [[nodiscard]] bool needed(const Entry& entry) const noexcept {
    return entry.completed.load() <= entries_[local_rank_].completed.load();
  }

  Header* header_;
  std::span<Entry> entries_;
  std::vector<int> ranks_;
  std::size_t local_rank_;
  Barrier barrier_;
  PeerProcesses processes_;
};

}  // namespace gradsync::detail
