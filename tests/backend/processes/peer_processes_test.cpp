#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "backend/processes/world.hpp"

namespace processes {
namespace {

using detail::ProcessId;

/// A process that runs `body` and then sleeps until it is killed.
struct Sleeper {
  template <class Body>
  explicit Sleeper(Body body) : pid(fork()) {
    if (pid == 0) {
      alarm(60);
      body();
      for (;;) pause();
    }
    id.pid = static_cast<std::uint64_t>(pid);
    id.started = detail::ProcessStatus::of(pid).value().started;
  }
  Sleeper(const Sleeper&) = delete;
  ~Sleeper() {
    kill(pid, SIGKILL);
    waitpid(pid, nullptr, 0);
  }

  /// Waits for a change of state, and leaves the process to be reaped.
  void await(int change) const {
    siginfo_t ignored{};
    waitid(P_PID, static_cast<id_t>(pid), &ignored, change | WNOWAIT);
  }

  pid_t pid;
  ProcessId id = ProcessId::of_this_process();
};

TEST_SUITE("fork") {
  TEST_CASE("a process has ended once it is a zombie, and not while it is stopped") {
    const ProcessId self = ProcessId::of_this_process();
    ProcessId id;
    {
      const Sleeper sleeper([] { (void)std::raise(SIGSTOP); });
      id = sleeper.id;
      sleeper.await(WSTOPPED);
      CHECK(id.visible_to(self));
      CHECK_FALSE(id.has_ended(self));
      kill(sleeper.pid, SIGKILL);
      sleeper.await(WEXITED);
      CHECK(id.has_ended(self));
    }
    CHECK(id.has_ended(self));
  }

  TEST_CASE("a process whose first thread has exited lives on") {
    const Sleeper sleeper([] {
      std::thread([] { sleep(60); }).detach();
      syscall(SYS_exit, 0);
    });
    while (!detail::ProcessStatus::of(sleeper.pid).value().zombie) std::this_thread::yield();
    CHECK_FALSE(sleeper.id.has_ended(ProcessId::of_this_process()));
  }

  TEST_CASE("a later process with the same id is another, unless all start times have changed") {
    const Sleeper sleeper([] {});
    ProcessId self = ProcessId::of_this_process();
    ProcessId earlier = sleeper.id;
    --earlier.started;
    CHECK(earlier.has_ended(self));
    --self.started;
    CHECK_FALSE(earlier.has_ended(self));
  }

  TEST_CASE("only a rank that was seen on this host is ever reported") {
    const Sleeper sleeper([] {});
    std::array ids{ProcessId::of_this_process(), sleeper.id, sleeper.id, sleeper.id, ProcessId()};
    ids[1].scope += 2;    // another host, or another namespace
    ids[2].started += 1;  // a clone of this machine
    detail::PeerProcesses peers(ids, 0);
    CHECK(peers.ended_by_now().empty());
    kill(sleeper.pid, SIGKILL);
    sleeper.await(WEXITED);
    CHECK(std::ranges::equal(peers.ended_by_now(), std::array{3}));
  }
}

}  // namespace
}  // namespace processes
