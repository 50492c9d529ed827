#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/local/peer_processes.hpp"
#include "gradsync/core/view.hpp"
#include "gradsync/core/watch.hpp"
#include "gradsync/detail/util/keep_for_good.hpp"

namespace gradsync::detail {

using MpiRequests = std::vector<MPI_Request>;

/// Throws `BackendError` unless `code` is a success.
inline void require_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw BackendError(cat(call, " failed: ", text.data()));
}

inline bool mpi_is_running() noexcept {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  return started != 0 && ended == 0;
}

/// Set once a wait has timed out or a rank's process has ended: `MPI_Finalize` might then wait for
/// a rank that never comes.
inline std::atomic<bool> mpi_lost_a_rank = false;

/// Polls on while a wait is young: for longer than a sleeping peer takes to wake, or the two would
/// keep sending each other to sleep. Later it sleeps for a small share of the time so far, since
/// ranks may outnumber cores. It never yields: when backward keeps the cores busy, each yield would
/// cost a whole time slice, once for every chunk.
inline void pause_after(Clock::duration waited) {
  using std::chrono::microseconds;
  if (waited < microseconds(500)) return;
  std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, microseconds(1000)));
}

/// A private communicator: messages with a deadline, and the notices by which ranks tell each
/// other of an abort or a roll call.
class MpiConnection {
 public:
  /// Data goes `outbound` to the rank that sums it, and the result comes back `inbound`.
  enum Tag : int { outbound, inbound, control, notice };

  explicit MpiConnection(MPI_Comm parent) : parent_(parent) {
    require_mpi(MPI_Comm_rank(parent, &rank_), "MPI_Comm_rank");
    require_mpi(MPI_Comm_size(parent, &size_), "MPI_Comm_size");
  }
  MpiConnection(const MpiConnection&) = delete;
  MpiConnection& operator=(const MpiConnection&) = delete;

  ~MpiConnection() {
    if (!processes_.ended_by_now().empty()) mpi_lost_a_rank = true;
    // After a failure the communicator stays: the next one would get its context id, and with that
    // the messages that are still on their way.
    if (!open_ || failed_ || !mpi_is_running()) return;
    read_notices();
    if (!departure_ && !roll_called_) MPI_Comm_free(&pinned_->comm);
  }

  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] bool is_open() const noexcept { return open_; }
  [[nodiscard]] MPI_Comm comm() const noexcept { return pinned_->comm; }

  void open(Watch& watch) {
    waiting_.assign(static_cast<std::size_t>(size_), false);
    MpiRequests requests(1);
    require_mpi(MPI_Comm_idup(parent_, &pinned_->comm, requests.data()), "MPI_Comm_idup");
    try {
      wait(requests, watch);
    } catch (...) {
      fail();
      mpi_lost_a_rank = true;
      throw;
    }
    require_mpi(MPI_Comm_set_errhandler(comm(), MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    open_ = true;
  }

  /// From now on, a wait ends if it outlasts one of these processes.
  void watch_processes(PeerProcesses processes) noexcept { processes_ = std::move(processes); }
  [[nodiscard]] PeerProcesses& processes() noexcept { return processes_; }

  /// Of data, without control messages.
  [[nodiscard]] std::size_t bytes_sent() const noexcept { return bytes_sent_; }
  void count_sent(std::size_t bytes) noexcept { bytes_sent_ += bytes; }

  void send(const void* data, std::size_t bytes, int peer, Tag tag, MpiRequests& requests) {
    if (tag == outbound || tag == inbound) count_sent(bytes);
    require_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, comm(),
                          &requests.emplace_back(MPI_REQUEST_NULL)),
                "MPI_Isend");
  }

  void receive(void* data, std::size_t bytes, int peer, Tag tag, MpiRequests& requests) const {
    require_mpi(MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, comm(),
                          &requests.emplace_back(MPI_REQUEST_NULL)),
                "MPI_Irecv");
  }

  /// Completes and removes the requests. If it throws, they stay.
  void wait(MpiRequests& requests, Watch& watch) {
    if (requests.empty()) return;
    for (const auto start = Clock::now(); !test(requests);) {
      const auto now = Clock::now();
      if (now > next_look_) {
        next_look_ = now + std::chrono::milliseconds(2);
        check();
        watch.check();
        processes_.check(start);
      }
      pause_after(now - start);
    }
    requests.clear();
  }

  /// Notes the end of a collective of all ranks.
  void count_collective() noexcept { ++completed_; }

  /// Runs `work` as the last part of the collective that was counted last, so that a peer which has
  /// left after its own last part does not fail it.
  template <class Work>
  void continue_collective(Work work) {
    --completed_;
    work();
    ++completed_;
  }

  /// Throws if a peer has called the roll, or has left without doing its part of this collective.
  void check() {
    if (!open_) return;
    read_notices();
    if (roll_called_) throw TimeoutError("the deadline passed on a peer");
    if (departure_ && earliest_departure_ <= completed_) {
      throw Departure(departure_->rank, departure_->reason.data()).error();
    }
  }

  /// Tells every peer that this rank is waiting, and returns those that do not say the same.
  std::vector<int> roll_call() {
    fail();
    mpi_lost_a_rank = true;
    if (!open_) return {};
    if (!std::exchange(answered_, true)) {
      pinned_->answer = {Notice::waiting, rank_, completed_, {}};
      MpiRequests requests = announce(pinned_->answer);
      waiting_[static_cast<std::size_t>(rank_)] = true;
      deliver(requests, Seconds(1), [&] {
        read_notices();
        return std::find(waiting_.begin(), waiting_.end(), false) == waiting_.end();
      });
    }
    std::vector<int> missing;
    for (int r = 0; r < size_; ++r) {
      if (!waiting_[static_cast<std::size_t>(r)]) missing.push_back(r);
    }
    return missing;
  }

  /// Tells the peers that `rank` is gone. If a notice has come, it passes that on, so that all name
  /// the first.
  void abort(int rank, std::string_view reason) noexcept try {
    fail();
    if (!open_ || !mpi_is_running() || std::exchange(answered_, true)) return;
    read_notices();
    Notice& notice_to_send = pinned_->answer;
    const auto ended = processes_.ended_by_now();
    const bool has_ended = std::find(ended.begin(), ended.end(), rank) != ended.end();
    notice_to_send =
        departure_.value_or(Notice{has_ended ? Notice::ended : Notice::left, rank, 0, {}});
    if (!departure_)
      (void)reason.copy(notice_to_send.reason.data(), notice_to_send.reason.size() - 1);
    notice_to_send.completed = completed_;
    MpiRequests requests = announce(notice_to_send);
    deliver(requests, Seconds(0.05), [] { return true; });
  } catch (...) {
    // The peers learn of it at their deadline.
  }

  void fail() {
    if (!std::exchange(failed_, true)) keep_for_good(pinned_);
  }

 private:
  struct Notice {
    enum Kind : std::int32_t { left, ended, waiting };
    Kind kind;
    std::int32_t rank;
    std::uint64_t completed;  ///< Collectives in which the sender has done its part.
    std::array<char, 512> reason;
  };

  /// What MPI may still point to after a failure.
  struct Pinned {
    MPI_Comm comm = MPI_COMM_NULL;
    Notice answer{};
  };

  static bool test(MpiRequests& requests) {
    int done = 0;
    require_mpi(
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE),
        "MPI_Testall");
    return done != 0;
  }

  void read_notices() noexcept {
    for (;;) {
      int found = 0;
      MPI_Message message = MPI_MESSAGE_NULL;
      MPI_Improbe(MPI_ANY_SOURCE, notice, comm(), &found, &message, MPI_STATUS_IGNORE);
      Notice read{};
      if (found == 0 ||
          MPI_Mrecv(&read, sizeof(read), MPI_BYTE, &message, MPI_STATUS_IGNORE) != MPI_SUCCESS) {
        return;
      }
      if (read.kind == Notice::waiting) {
        roll_called_ = true;
        waiting_[static_cast<std::size_t>(read.rank)] = true;
      } else {
        if (read.kind == Notice::ended) mpi_lost_a_rank = true;
        if (!departure_) departure_ = read;
        earliest_departure_ = std::min(earliest_departure_, read.completed);
      }
    }
  }

  /// Errors are ignored, since some of the peers may be gone.
  [[nodiscard]] MpiRequests announce(const Notice& message) const {
    MpiRequests requests;
    for (int peer = 0; peer < size_; ++peer) {
      MPI_Request request = MPI_REQUEST_NULL;
      if (peer != rank_ && MPI_Isend(&message, sizeof(message), MPI_BYTE, peer, notice, comm(),
                                     &request) == MPI_SUCCESS) {
        requests.push_back(request);
      }
    }
    return requests;
  }

  /// Drives MPI until the requests are complete and `done()`, or until `limit`.
  template <class Done>
  static void deliver(MpiRequests& requests, Seconds limit, Done done) {
    const auto start = Clock::now();
    for (auto now = start; now - start < limit; now = Clock::now()) {
      int sent = 0;
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &sent, MPI_STATUSES_IGNORE);
      if (done() && sent != 0) return;
      pause_after(now - start);
    }
  }

  MPI_Comm parent_;
  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<Pinned> pinned_ = std::make_shared<Pinned>();
  std::uint64_t completed_ = 1;  // with the duplication
  std::size_t bytes_sent_ = 0;
  PeerProcesses processes_;
  Clock::time_point next_look_;
  bool open_ = false;
  bool failed_ = false;
  bool answered_ = false;  // with a notice of either kind

  // What the peers' notices have said.
  bool roll_called_ = false;
  std::vector<bool> waiting_;
  std::optional<Notice> departure_;
  std::uint64_t earliest_departure_ = ~std::uint64_t{0};
};

}  // namespace gradsync::detail
