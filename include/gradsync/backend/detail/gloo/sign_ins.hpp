#pragma once

#include <algorithm>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "gradsync/backend/detail/departure.hpp"
#include "gradsync/backend/detail/local/process.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// What the ranks say of themselves when they come to a rendezvous: how many they are, and their
/// process. Until they are connected, nothing else can tell that one has died.
class SignIns {
 public:
  SignIns(int rank, int size) : rank_(rank), size_(size) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) unread_.push_back(peer);
    }
  }

  [[nodiscard]] std::string own() const {
    return cat(size_, " ", self_.scope, " ", self_.pid, " ", self_.started);
  }

  [[nodiscard]] const std::vector<int>& unread() const noexcept { return unread_; }

  /// Throws `MismatchError` if that peer is one of another number of ranks.
  void read(int peer, const std::string& text) {
    std::erase(unread_, peer);
    int size = 0;
    ProcessId process;
    std::istringstream(text) >> size >> process.scope >> process.pid >> process.started;
    if (size != size_) {
      throw MismatchError(
          cat("rank ", rank_, " is one of ", size_, " ranks, but rank ", peer, " is one of ", size,
              ". Give all ranks one size, and each running job a rendezvous folder of its own"),
          {.ranks = {std::min(rank_, peer), std::max(rank_, peer)}});
    }
    if (process.visible_to(self_)) neighbours_.push_back({peer, process});
  }

  /// Throws `PeerError` a second after a rank of this host has ended, so that its notice, if it
  /// has left one, comes first.
  void check_processes() {
    if (ended_) {
      if (Clock::now() - ended_at_ < Seconds(1)) return;
      throw Departure(*ended_, Departure::process_ended).error();
    }
    for (const Neighbour& neighbour : neighbours_) {
      if (!ended_ && neighbour.process.has_ended(self_)) ended_ = neighbour.rank;
    }
    ended_at_ = Clock::now();
  }

 private:
  struct Neighbour {
    int rank = 0;
    ProcessId process;
  };

  int rank_;
  int size_;
  ProcessId self_ = ProcessId::of_this_process();
  std::vector<int> unread_;
  std::vector<Neighbour> neighbours_;
  std::optional<int> ended_;
  Clock::time_point ended_at_;
};

}  // namespace gradsync::detail
