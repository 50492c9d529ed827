#pragma once

#include <csignal>
#include <exception>
#include <functional>

#include "gradsync/backend/detail/processes/staged_channel.hpp"
#include "gradsync/backend/detail/processes/supervisor.hpp"
#include "gradsync/backend/shared_memory.hpp"

namespace gradsync {

/// Settings of `run_processes`.
struct ProcessOptions {
  /// How long the ranks may go on after one has failed or a signal has come. Then they are killed.
  Seconds grace{10};
};

namespace backend {
class Processes;
}  // namespace backend

/// Calls `rank_main(backend::Processes)` in each of `ranks` forked processes, from 1 to 1024, and
/// waits for all of them. It needs Linux. A rank has a copy of the caller's memory but none of its
/// other threads, so call this before starting threads, MPI or CUDA. A rank ends with `_exit`.
///
/// If ranks fail, it throws for the lowest one, preferring a cause to the `PeerError`s that it led
/// to. An `Error` keeps its type, text and context. Any other exception, a signal and an exit
/// status other than 0 become a `PeerError` that names the rank.
///
/// SIGINT, SIGTERM and SIGHUP go on to the ranks. Once those have ended, the signal is raised again
/// here. If the program's handler returns and a rank has failed, it throws `AbortedError`. No rank
/// outlives the call, even if the caller is killed.
inline void run_processes(int ranks, const std::function<void(backend::Processes)>& rank_main,
                          ProcessOptions options = {});

namespace backend {

/// A rank of `run_processes`. The ranks sum straight from each other's gradients, with the same
/// bits as on `Threads`. They must build their reducers in one order.
class Processes : public SharedMemory<detail::StagedChannel> {
 public:
  /// A backend with the same ranks, for another reducer. It does not block, and also works after
  /// this one was moved into a reducer.
  [[nodiscard]] Processes duplicate() const { return {*job_, rank()}; }

 private:
  friend void gradsync::run_processes(int, const std::function<void(Processes)>&, ProcessOptions);

  Processes(detail::ProcessJob& job, int rank)
      : SharedMemory(detail::StagedChannel(job, rank), {.host = "the parent's"}), job_(&job) {}

  detail::ProcessJob* job_;  ///< It lasts as long as a rank's process.
};

static_assert(SlicingBackend<Processes>);

}  // namespace backend

inline void run_processes(int ranks, const std::function<void(backend::Processes)>& rank_main,
                          ProcessOptions options) {
  constexpr int most_ranks = 1024;
  if (ranks < 1 || ranks > most_ranks) {
    throw UsageError(
        detail::cat("run_processes starts 1 to ", most_ranks, " ranks, not ", ranks, "."));
  }
  if (!rank_main) throw UsageError("run_processes needs a function for the ranks to call.");
  if (!(options.grace >= Seconds::zero())) {
    throw UsageError(
        detail::cat("the grace is ", options.grace.count(), " s, but it must be 0 or more."));
  }
  std::exception_ptr failure;
  {
    detail::ProcessJob job(ranks);
    const detail::CaughtSignals signals;
    detail::Supervisor supervisor(job);
    supervisor.run(
        signals, [&](int rank) { rank_main(backend::Processes(job, rank)); }, options.grace);
    failure = supervisor.failure();
  }
  if (const int signal = detail::CaughtSignals::first()) {
    (void)std::raise(signal);
    if (failure) {
      throw AbortedError(
          detail::cat("the ranks were stopped by ", detail::Supervisor::signal_name(signal), "."));
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace gradsync
