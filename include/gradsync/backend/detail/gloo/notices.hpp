#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/departure.hpp"
#include "gradsync/backend/detail/gloo/library.hpp"

namespace gradsync::detail {

/// Gloo writes to its sockets in a way that raises SIGPIPE if the peer has just gone. A handler,
/// unlike `SIG_IGN`, is not passed on to the programs that this one starts.
inline void survive_broken_pipes() noexcept {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int /*signal*/) {};
  action.sa_flags = SA_RESTART;
  (void)sigaction(SIGPIPE, &action, nullptr);
}

/// Each rank's last message to every peer of a Gloo group: it has left, or it has timed out. The
/// receives stay posted from the start, so no store is needed, and no socket has to close.
class GlooNotices {
 public:
  /// `group` must outlive this object.
  explicit GlooNotices(GlooGroup& group)
      : group_(group),
        rank_(group.rank()),
        size_(group.size()),
        rows_(GlooMemory::zeros(index(size_ + 1) * sizeof(Notice))),
        receives_(static_cast<std::size_t>(size_)),
        heard_(receives_.size(), Notice::none) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) receives_[index(peer)] = group.receive(memory_of(peer), peer, notice_tag);
    }
  }

  /// Tells the peers that `at_fault` is gone, and how many collectives this rank has completed.
  void leave(int at_fault, std::string_view reason, std::uint64_t completed) {
    Notice notice{.completed = completed, .at_fault = at_fault, .kind = Notice::left};
    (void)reason.copy(notice.reason.data(), notice.reason.size() - 1);
    announce(notice);
  }

  /// Throws if a peer has timed out, or has left with no more than `completed` collectives.
  void check(std::uint64_t completed) {
    (void)read();
    const Notice* first = nullptr;
    for (int peer = 0; peer < size_; ++peer) {
      const auto kind = heard_[index(peer)];
      if (kind == Notice::waiting) throw TimeoutError("the deadline passed on a peer");
      if (kind == Notice::left && (first == nullptr || row(peer).completed < first->completed))
        first = &row(peer);
    }
    if (first != nullptr && first->completed <= completed)
      throw Departure(first->at_fault, first->reason.data()).error();
  }

  /// Whether a notice of this peer's has been read.
  [[nodiscard]] bool heard_from(int peer) const noexcept {
    return heard_[index(peer)] != Notice::none;
  }

  /// Tells every peer that this rank is waiting. Returns those that neither say the same, nor have
  /// done their part. It listens until none has answered for 0.9 s, since many ranks take longer.
  std::vector<int> roll_call(std::uint64_t completed) {
    announce({.kind = Notice::waiting});
    std::size_t answers = read();
    for (auto last = Clock::now();
         answers + 1 < heard_.size() && Clock::now() - last < Seconds(0.9);) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      if (const std::size_t now = read(); std::exchange(answers, now) != now) last = Clock::now();
    }
    std::vector<int> missing;
    for (int peer = 0; peer < size_; ++peer) {
      const auto kind = heard_[index(peer)];
      const bool done = kind == Notice::left && row(peer).completed > completed;
      if (peer != rank_ && kind != Notice::waiting && !done) missing.push_back(peer);
    }
    return missing;
  }

  /// A peer whose connection has closed with no notice before it, if there is one.
  std::optional<int> vanished() {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ || heard_from(peer) || receive_nothing(group_, peer)) continue;
      (void)read();
      if (!heard_from(peer)) return peer;
    }
    return std::nullopt;
  }

  /// Closes this rank's connections in `group`, which fails its pending work. Gloo has no call for
  /// that, but does it when a wait times out.
  void disconnect(GlooGroup& group) {
    for (int peer = 0; peer < group.size(); ++peer) {
      try {
        if (peer == group.rank()) continue;
        if (const auto work = receive_nothing(group, peer)) work(std::chrono::milliseconds(1));
      } catch (const std::exception&) {
        // That was the aim.
      }
    }
  }

 private:
  struct Notice {
    enum Kind : std::uint32_t { none, left, waiting };
    std::uint64_t completed = 0;
    std::array<char, 1008> reason{};
    std::int32_t at_fault = 0;
    Kind kind = none;  ///< Last, so that it shows when the rest has come.
  };

  // Above the tags of `Dissemination`. Nothing is ever sent with the second.
  static constexpr int notice_tag = 1 << 24;
  static constexpr int unused_tag = notice_tag + 1;

  static std::size_t index(int peer) noexcept { return static_cast<std::size_t>(peer); }
  [[nodiscard]] Notice& row(int peer) const { return rows_.as<Notice>()[peer]; }
  [[nodiscard]] GlooMemory memory_of(int peer) const {
    return rows_.part(index(peer) * sizeof(Notice), sizeof(Notice));
  }

  /// Returns how many peers have been heard. A receive cannot be polled, but its memory can.
  std::size_t read() {
    for (int peer = 0; peer < size_; ++peer) {
      GlooMessage& receive = receives_[index(peer)];
      if (!receive || std::atomic_ref(row(peer).kind).load() == Notice::none) continue;
      try {
        std::exchange(receive, {})(std::chrono::seconds(1));
      } catch (const std::exception&) {
        // The connection has closed since.
      }
      heard_[index(peer)] = row(peer).kind;
      ++answers_;
    }
    return answers_;
  }

  /// Only the first call sends. It does not wait: the peers' receives are posted, so Gloo writes at
  /// once.
  void announce(const Notice& notice) {
    if (row(rank_).kind != Notice::none) return;
    row(rank_) = notice;
    (void)read();
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_ || heard_[index(peer)] == Notice::left) continue;
      try {
        sends_.push_back(group_.send(memory_of(rank_), peer, notice_tag));
      } catch (const std::exception&) {
        // That peer is gone.
      }
    }
  }

  /// A receive that never completes, or null if the connection has closed.
  GlooMessage receive_nothing(GlooGroup& group, int peer) {
    try {
      return group.receive(memory_of(size_), peer, unused_tag);
    } catch (const std::exception&) {
      return {};
    }
  }

  GlooGroup& group_;
  int rank_;
  int size_;
  GlooMemory rows_;  ///< Each rank's notice, and a spare one.
  std::vector<GlooMessage> receives_;
  std::vector<GlooMessage> sends_;
  std::vector<Notice::Kind> heard_;
  std::size_t answers_ = 0;
};

}  // namespace gradsync::detail
