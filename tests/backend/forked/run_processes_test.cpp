#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iterator>

#include "backend/forked/ranks.hpp"

namespace forked {
namespace {

bool has_no_child() { return waitpid(-1, nullptr, WNOHANG) < 0 && errno == ECHILD; }

[[noreturn]] void sleep_for_good() {
  for (;;) pause();
}

/// A program of its own, for tests that signal it or change its limits.
class Program {
 public:
  explicit Program(const std::function<void()>& main) {
    (void)std::fflush(nullptr);
    pid_ = fork();
    if (pid_ != 0) return;
    try {
      for (const int number : {SIGINT, SIGTERM, SIGHUP}) (void)std::signal(number, SIG_DFL);
      main();
      _exit(0);
    } catch (const std::exception& error) {
      (void)std::fprintf(stderr, "%s\n", error.what());
      _exit(1);
    }
  }

  void send(int number) const { kill(pid_, number); }

  /// Its exit status, or minus the signal that has ended it.
  [[nodiscard]] int end() const {
    int status = 0;
    waitpid(pid_, &status, 0);
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
  }

 private:
  pid_t pid_;
};

volatile std::sig_atomic_t signals_caught = 0;
void count_signal(int /*number*/) { signals_caught = signals_caught + 1; }

TEST_SUITE("processes") {
  TEST_CASE("each rank is a process of its own, and its output is written once") {
    const TemporaryFolder folder;
    const std::string path = folder.path + "/output";
    std::FILE* file = std::fopen(path.c_str(), "a");
    (void)std::fputs("before ", file);
    const SharedNumber ranks;
    int untouched = 0;
    run_processes(3, [&](const Processes& end) {
      expect(end.size() == 3 && ++untouched == 1);
      *ranks += 1U << unsigned(end.rank());
      (void)std::fputs("rank ", file);
    });
    (void)std::fclose(file);
    std::ifstream written(path);
    CHECK(std::string(std::istreambuf_iterator(written), {}) == "before rank rank rank ");
    CHECK(*ranks == 7U);
    CHECK(untouched == 0);
    CHECK(has_no_child());
  }

  TEST_CASE("bad arguments start nothing") {
    const auto fails = [](const Processes&) { expect(false); };
    for (const int ranks : {-1, 0, 1025})
      thrown<UsageError>("1 to 1024 ranks", [&] { run_processes(ranks, fails); });
    thrown<UsageError>("needs a function", [] { run_processes(1, nullptr); });
    thrown<UsageError>("grace", [&] { run_processes(1, fails, {Seconds(std::nan(""))}); });
    CHECK(has_no_child());
  }

  TEST_CASE("the cause comes back with its type and context, not the PeerErrors that it led to") {
    const auto round_trip = []<class ErrorType>(const ErrorType& sent) {
      const auto error = thrown<ErrorType>("it broke", [&] {
        run_processes(3, [&](Processes end) {
          AnyReducer reducer = small_reducer(std::move(end));
          if (reducer.rank() == 2) throw sent;
          step(reducer);
        });
      });
      CHECK(error.step() == sent.step());
      CHECK(error.ranks() == sent.ranks());
      CHECK(error.parameters() == sent.parameters());
    };
    round_trip(UsageError("it broke"));
    round_trip(DriftError("it broke", {7, {0, 2}, {"a", "", "b\n\"c\""}}));
    round_trip(AbortedError("it broke" + std::string(100'000, '!'), {.step = 0}));
  }

  TEST_CASE("any other end of a rank is a PeerError that names it") {
    const std::vector<std::pair<std::string, std::function<void()>>> ends{
        {"rank 1 failed: no data", [] { throw std::runtime_error("no data"); }},
        {"rank 1 failed: an exception", [] { throw 1; }},
        {"rank 1 exited with status 3", [] { _exit(3); }},
        {"rank 1 was ended by signal 9", [] { (void)std::raise(SIGKILL); }}};
    for (const auto& way : ends) {
      const auto error = thrown<PeerError>(way.first, [&] {
        run_processes(3, [&](Processes end) {
          if (end.rank() == 1) way.second();
          small_reducer(std::move(end));
        });
      });
      CHECK(error.ranks() == std::vector{1});
    }
    CHECK_NOTHROW(run_processes(2, [](const Processes&) { _exit(0); }));
  }

  TEST_CASE("ranks that outlast the grace after a failure are killed, stopped ones too") {
    const auto rank_main = [](const Processes& end) {
      if (end.rank() == 2) throw PlanError("the cause");
      if (end.rank() == 1) (void)std::raise(SIGSTOP);
      sleep_for_good();
    };
    thrown<PlanError>("the cause", [&] { run_processes(3, rank_main, {Seconds(0.1)}); });
    CHECK(has_no_child());
  }

  TEST_CASE("a signal ends the ranks and then the program, and so does killing the program") {
    for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGKILL}) {
      std::array<int, 2> held_by_ranks{};
      REQUIRE(pipe(held_by_ranks.data()) == 0);
      const SharedNumber started;
      const Program program([&] {
        run_processes(2, [&](const Processes&) { ++*started, sleep_for_good(); }, {Seconds(1e9)});
      });
      close(held_by_ranks[1]);
      started.await(2);
      program.send(number);
      CHECK(program.end() == -number);
      char byte = 0;
      CHECK(read(held_by_ranks[0], &byte, 1) == 0);  // it returns once no process has the other end
      close(held_by_ranks[0]);
    }
  }

  TEST_CASE("Ctrl-C at a terminal reaches the program's handler once in each process") {
    const detail::Descriptor terminal(posix_openpt(O_RDWR | O_NOCTTY));
    REQUIRE((grantpt(terminal.number) == 0 && unlockpt(terminal.number) == 0));
    const SharedNumber started;
    const Program program([&] {
      expect(setsid() >= 0 && open(ptsname(terminal.number), O_RDWR) >= 0);
      (void)std::signal(SIGINT, count_signal);
      run_processes(2, [&](const Processes&) {
        ++*started;
        while (signals_caught == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        expect(signals_caught == 1);
      });
      expect(signals_caught == 1);
    });
    started.await(2);
    REQUIRE(write(terminal.number, "\x03", 1) == 1);
    CHECK(program.end() == 0);
  }

  TEST_CASE("with a handler that returns, ranks that do not end give an AbortedError") {
    const SharedNumber started;
    const Program program([&] {
      (void)std::signal(SIGTERM, count_signal);
      (void)std::signal(SIGHUP, SIG_IGN);
      thrown<AbortedError>("signal 15", [&] {
        run_processes(2, [&](const Processes&) { ++*started, sleep_for_good(); }, {Seconds(0.1)});
      });
      expect(signals_caught == 1 && has_no_child());
    });
    started.await(2);
    program.send(SIGHUP);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));  // so that it would be the first
    program.send(SIGTERM);
    CHECK(program.end() == 0);
  }

  TEST_CASE("it works in a program that ignores SIGCHLD, and within a rank") {
    const Program program([] {
      (void)std::signal(SIGCHLD, SIG_IGN);
      run_processes(2, [](const Processes&) { run_processes(2, [](const Processes&) {}); });
      thrown<PeerError>("rank 0 ended before",
                        [] { run_processes(1, [](const Processes&) { _exit(3); }); });
    });
    CHECK(program.end() == 0);
  }

  TEST_CASE("if not all ranks can be started, none runs") {
    const SharedNumber ran;
    const Program program([&] {
      const rlimit limit{4, 4};
      expect(geteuid() != 0 || setuid(61'234) == 0);  // the limit does not bind root
      expect(setrlimit(RLIMIT_NPROC, &limit) == 0);
      thrown<ResourceError>("could not start the process of rank",
                            [&] { run_processes(8, [&](const Processes&) { ++*ran; }); });
      expect(has_no_child());
    });
    CHECK(program.end() == 0);
    CHECK(*ran == 0U);
  }
}

}  // namespace
}  // namespace forked
