#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <exception>
#include <functional>
#include <iostream>
#include <optional>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "gradsync/backend/detail/processes/caught_signals.hpp"
#include "gradsync/backend/detail/processes/job.hpp"
#include "gradsync/core/watch.hpp"

namespace gradsync::detail {

/// Forks a job's ranks and waits for them. None outlives it.
class Supervisor {
 public:
  explicit Supervisor(ProcessJob& job) : job_(job) {
    children_.reserve(static_cast<std::size_t>(job.size()));
  }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  ~Supervisor() {
    send(SIGKILL);
    for (const Child& child : children_) {
      while (child.running && waitpid(child.pid, nullptr, 0) < 0 && errno == EINTR) continue;
    }
  }

  /// Returns when every rank has ended. Those that last `grace` past a failure or a signal are
  /// killed. Throws `ResourceError` if it cannot start them all, and then none has run.
  void run(const CaughtSignals& signals, const std::function<void(int)>& rank_main, Seconds grace) {
    flush_output();  // or each rank would write it again
    const pid_t parent = getpid();
    for (int rank = 0; rank < job_.size(); ++rank) {
      const pid_t child = signals.fork_child();
      if (child == 0) be_rank(rank, parent, rank_main);
      if (child < 0) {
        throw ResourceError(cat("could not start the process of rank ", rank, " (",
                                std::generic_category().message(errno),
                                "). Raise `ulimit -u` or the container's limit on processes, or "
                                "use fewer ranks."));
      }
      children_.push_back({child});
    }
    // Ctrl-C has missed the ranks that were forked after it.
    CaughtSignals::first() == 0 ? job_.start() : kill_all();

    std::optional<Clock::time_point> ending_since;
    for (Seconds pause(0.001); reap(); pause = std::min(2 * pause, Seconds(0.02))) {
      CaughtSignals::pass_on([&](int number) { send(number); });
      if (!ending_since && (failed_ || CaughtSignals::first() != 0)) ending_since = Clock::now();
      if (ending_since && Clock::now() - *ending_since > grace) kill_all();
      std::this_thread::sleep_for(pause);
    }
  }

  /// After `run`: the failure that is most likely the cause of the others, or null if there is
  /// none.
  [[nodiscard]] std::exception_ptr failure() const {
    int worst = 0;
    for (int rank = 1; rank < job_.size(); ++rank) {
      if (end_of(rank) > end_of(worst)) worst = rank;
    }
    if (end_of(worst) == End::success) return nullptr;
    if (job_.result(worst).state() == RankResult::State::threw)
      return job_.result(worst).error(worst);
    const std::optional<int> status = children_[static_cast<std::size_t>(worst)].status;
    const std::string how = !status ? "ended before its function had returned"
                            : WIFSIGNALED(*status)
                                ? cat("was ended by ", signal_name(WTERMSIG(*status)))
                                : cat("exited with status ", WEXITSTATUS(*status));
    return std::make_exception_ptr(
        PeerError(cat("the process of rank ", worst, " ", how, "."), {.ranks = {worst}}));
  }

  static std::string signal_name(int number) {
    return cat("signal ", number, " (", strsignal(number), ")");
  }

 private:
  struct Child {
    pid_t pid = 0;
    bool running = true;
    bool killed = false;          ///< By the supervisor.
    std::optional<int> status{};  ///< Unknown if the program ignores SIGCHLD or reaps on its own.
  };

  /// A later one says more of why the job failed.
  enum class End : std::uint8_t { success, killed, peer_error, exit_status, own_failure };

  static void flush_output() {
    std::cout.flush();
    std::clog.flush();
    (void)std::fflush(nullptr);
  }

  // It never returns to the caller's code, and leaves the parent's exit handlers to the parent.
  [[noreturn]] void be_rank(int rank, pid_t parent,
                            const std::function<void(int)>& rank_main) noexcept {
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(1);
    int status = 0;
    try {
      job_.attach();
      job_.await_start();
      rank_main(rank);
      flush_output();
      job_.result(rank).set_returned();
    } catch (...) {
      job_.result(rank).set_thrown();
      flush_output();
      status = 1;
    }
    _exit(status);
  }

  /// Returns whether any rank is still running.
  bool reap() {
    bool any = false;
    for (int rank = 0; rank < job_.size(); ++rank) {
      Child& child = children_[static_cast<std::size_t>(rank)];
      if (!child.running) continue;
      int status = 0;
      const pid_t found = waitpid(child.pid, &status, WNOHANG);
      child.running = found == 0;
      any = any || child.running;
      if (child.running) continue;
      if (found > 0) child.status = status;
      job_.note_ended(rank);
      failed_ = failed_ || end_of(rank) != End::success;
    }
    return any;
  }

  [[nodiscard]] End end_of(int rank) const noexcept {
    const RankResult& result = job_.result(rank);
    const Child& child = children_[static_cast<std::size_t>(rank)];
    if (result.state() == RankResult::State::returned || child.status == 0) return End::success;
    if (result.state() == RankResult::State::threw)
      return result.blames_peer() ? End::peer_error : End::own_failure;
    if (child.killed) return End::killed;
    return child.status && WIFEXITED(*child.status) ? End::exit_status : End::own_failure;
  }

  void send(int number) const noexcept {
    for (const Child& child : children_) {
      if (child.running) kill(child.pid, number);
    }
  }

  void kill_all() noexcept {
    for (Child& child : children_) child.killed = child.killed || child.running;
    send(SIGKILL);
  }

  ProcessJob& job_;
  std::vector<Child> children_;
  bool failed_ = false;
};

}  // namespace gradsync::detail
