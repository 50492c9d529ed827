#pragma once

#include <mpi.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "gradsync/backend/detail/mpi/collectives.hpp"
#include "gradsync/core/backend.hpp"
#include "gradsync/core/host_level.hpp"
#include "gradsync/detail/util/compared_values.hpp"

namespace gradsync::backend {

/// Starts MPI with `MPI_THREAD_MULTIPLE`, unless it is running, and ends what it started.
///
/// `MPI_Finalize` waits for every rank. So it is left out when an exception ends the session, a
/// wait has timed out or a rank has died; the launcher then ends the job when this process exits.
/// A forked child leaves it out too.
class MpiSession {
 public:
  MpiSession() {
    if (detail::mpi_is_running()) return;
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended != 0) throw UsageError("MPI has been finalised, and cannot be started again.");
    int provided = 0;
    detail::require_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided),
                        "MPI_Init_thread");
    started_by_ = getpid();
  }
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;

  ~MpiSession() {
    const bool orderly = std::uncaught_exceptions() == exceptions_ && !detail::mpi_lost_a_rank;
    if (started_by_ == getpid() && orderly && detail::mpi_is_running()) MPI_Finalize();
  }

 private:
  pid_t started_by_ = 0;
  int exceptions_ = std::uncaught_exceptions();
};

/// Settings of `Mpi`. They must be the same on every rank.
struct MpiOptions {
  /// The largest message: a multiple of 64, up to 1 GiB. The default stays in cache between being
  /// received and being summed. Scratch is about 6 chunks for each rank, and 12 MiB at most unless
  /// a chunk is over 2 MiB.
  std::size_t chunk_bytes = std::size_t{256} << 10U;
  /// Sum fp32 and fp64 with `MPI_Iallreduce`, one chunk a call: for large jobs on a tuned fabric,
  /// with a larger chunk. The order of the additions is then MPI's choice.
  bool native_all_reduce = false;
};

/// Ranks that are MPI processes. Messages travel on a duplicate of the communicator, so the program
/// may use MPI beside it. Without `native_all_reduce`, sums have the same bits as on `Threads`.
class Mpi {
 public:
  /// Not collective: `open` makes the duplicate, and `comm` must stay valid until then. Throws
  /// `UsageError` unless MPI is running with `MPI_THREAD_MULTIPLE`.
  explicit Mpi(MPI_Comm comm = MPI_COMM_WORLD, MpiOptions options = {}) : options_(options) {
    require_usable(comm, options);
    connection_ = std::make_unique<detail::MpiConnection>(comm);
    collectives_ = std::make_unique<detail::MpiCollectives>(*connection_, options.chunk_bytes);
    rank_ = connection_->rank();
    size_ = connection_->size();
  }

  /// These two also work after the backend was moved into a reducer.
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int size() const noexcept { return size_; }
  [[nodiscard]] static Device& device() { return host_device(); }

  /// The data that was given to MPI to send. `native_all_reduce` counts as a ring.
  [[nodiscard]] std::size_t total_bytes_sent() const noexcept {
    return connection_ ? connection_->bytes_sent() : 0;
  }

  void open(Watch& watch) {
    if (!connection_ || connection_->is_open()) {
      throw UsageError("this Mpi backend is in use. Give each reducer one of its own.");
    }
    connection_->open(watch);
    const std::uint64_t mine = options_.chunk_bytes + (options_.native_all_reduce ? 1 : 0);
    if (!detail::same_on_all_ranks(mine, [&](auto words) { combine_bits(words, watch); })) {
      throw MismatchError("the ranks have different MpiOptions. Give each the same.");
    }
    connection_->watch_processes(detail::PeerProcesses::gather(
        rank_, size_, [&](auto words) { combine_bits(words, watch); }));
  }

  /// MPI sends and receives this memory in place. Other memory passes through scratch.
  Buffer allocate(std::size_t bytes, Watch& /*watch*/) {
    return collectives_->window().allocate(bytes);
  }

  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    collective([&](detail::MpiCollectives& run) {
      if (options_.native_all_reduce && !views.empty() && size_of(views[0].dtype) > 2) {
        run.native_all_reduce(views, scale, watch);
      } else {
        run.all_reduce(run.everyone(), views, scale, watch);
      }
    });
  }

  void all_reduce_among(std::span<const int> ranks, std::span<const View> views, double scale,
                        Watch& watch) {
    if (!std::binary_search(ranks.begin(), ranks.end(), rank_) || ranks.front() < 0 ||
        ranks.back() >= size_ ||
        std::adjacent_find(ranks.begin(), ranks.end(), std::greater_equal()) != ranks.end()) {
      throw UsageError(detail::cat("all_reduce_among needs ascending ranks below ", size_,
                                   " that include the caller's, ", rank_, "."));
    }
    guarded([&](detail::MpiCollectives& run) {
      connection_->continue_collective([&] { run.all_reduce(ranks, views, scale, watch); });
    });
  }

  /// For `SharedMemory`.
  void run_among(const detail::SubgroupCall& call, Watch& watch) {
    guarded([&](detail::MpiCollectives& run) {
      connection_->continue_collective([&] { detail::dispatch(call, run, watch); });
    });
  }

  void reduce_scatter(View view, Bounds bounds, double scale, Watch& watch) {
    collective([&](auto& run) { run.reduce_scatter(run.everyone(), view, bounds, scale, watch); });
  }

  void all_gather(View view, Bounds bounds, Watch& watch) {
    collective([&](auto& run) { run.all_gather(run.everyone(), view, bounds, watch); });
  }

  void all_to_all(ConstView send, Bounds bounds, View receive, Watch& watch) {
    collective([&](auto& run) { run.all_to_all(run.everyone(), send, bounds, receive, watch); });
  }

  void broadcast(View view, int root, Watch& watch) {
    if (root < 0 || root >= size_) {
      throw UsageError(detail::cat("the root, ", root, ", is not one of ", size_, " ranks."));
    }
    collective([&](auto& run) { run.broadcast(view, root, watch); });
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    collective([&](auto& run) { run.combine_bits(words, watch); });
  }

  /// Throws if a peer has left or has called the roll: for a rank that is waiting elsewhere.
  void poll() {
    connection_->continue_collective([&] { connection_->check(); });
  }

  /// Drives MPI for up to 50 ms, so that the notice leaves.
  void abort(std::string_view reason) noexcept {
    if (departure_) return abort(*departure_);
    if (connection_) connection_->abort(rank_, reason);
  }
  void abort(const detail::Departure& departure) noexcept {
    if (connection_) connection_->abort(departure.rank, departure.reason);
  }

  std::vector<int> roll_call() { return connection_->roll_call(); }

 private:
  static void require_usable(MPI_Comm comm, const MpiOptions& options) {
    if (!detail::mpi_is_running()) {
      throw UsageError("MPI is not running. Create a gradsync::backend::MpiSession first.");
    }
    int level = 0;
    MPI_Query_thread(&level);
    if (level < MPI_THREAD_MULTIPLE) {
      throw UsageError(
          "gradsync calls MPI from a thread of its own. Start MPI with MPI_Init_thread and "
          "MPI_THREAD_MULTIPLE, or with a gradsync::backend::MpiSession.");
    }
    int inter = 0;
    if (comm == MPI_COMM_NULL || (MPI_Comm_test_inter(comm, &inter), inter != 0)) {
      throw UsageError("the communicator is MPI_COMM_NULL or an intercommunicator.");
    }
    const std::size_t chunk = options.chunk_bytes;
    if (chunk == 0 || chunk % 64 != 0 || chunk > std::size_t{1} << 30U) {
      throw UsageError(
          detail::cat("chunk_bytes must be a multiple of 64 from 64 to 2^30, not ", chunk, "."));
    }
  }

  template <class Work>
  void guarded(Work work) {
    if (!connection_ || !connection_->is_open())
      throw UsageError("open the Mpi backend before using it.");
    try {
      work(*collectives_);
    } catch (...) {
      connection_->fail();
      collectives_->window().abandon();
      rethrow_with_cause();
    }
  }

  /// Notes which rank is at fault. MPI's own error may only be the effect of a rank's end.
  [[noreturn]] void rethrow_with_cause() try {
    try {
      throw;
    } catch (const BackendError&) {
      connection_->processes().throw_if_any_ended();
      throw;
    }
  } catch (const PeerError& error) {
    if (!error.ranks().empty()) departure_ = detail::Departure::from(error);
    throw;
  }

  template <class Work>
  void collective(Work work) {
    guarded(work);
    connection_->count_collective();
  }

  MpiOptions options_;
  int rank_ = 0;
  int size_ = 1;
  std::unique_ptr<detail::MpiConnection> connection_;
  std::unique_ptr<detail::MpiCollectives> collectives_;
  std::optional<detail::Departure> departure_;
};

static_assert(SlicingBackend<Mpi> && SubgroupBackend<Mpi>);

}  // namespace gradsync::backend
