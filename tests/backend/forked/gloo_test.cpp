#include <sched.h>
#include <sys/resource.h>

#include <fstream>
#include <iterator>

#include "backend/forked/contract.hpp"
#include "gradsync/backend/gloo.hpp"

namespace forked {
namespace {

using backend::Gloo;

struct GlooRanks {
  [[nodiscard]] Gloo end(const Processes& rank) const {
    return {rank.rank(), rank.size(), folder.path, {.interface = "lo"}};
  }
  [[nodiscard]] std::ptrdiff_t files() const {
    return std::distance(std::filesystem::directory_iterator(folder.path), {});
  }

  TemporaryFolder folder;
  MakeBackend alone = [this](const Processes& rank) { return end(rank); };
  MakeBackend two_hosts = [this](const Processes& rank) {
    return backend::SharedMemory(end(rank), {.host = cat("host ", rank.rank() % 2)});
  };
};

std::ptrdiff_t entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

TEST_SUITE("gloo") {
  TEST_CASE_FIXTURE(GlooRanks, "Gloo passes the backend suite") { check_conformance(alone); }

  TEST_CASE_FIXTURE(GlooRanks, "random schedules on Gloo match a float64 reference") {
    check_property(alone, 3, 19);
    check_property(two_hosts, 5, 31);
    check_property(alone, 1, 37);
    CHECK(files() == 1);  // the counter
  }

  TEST_CASE_FIXTURE(GlooRanks, "Gloo gives the bits of Threads") {
    check_same_bits_as_threads(alone);
  }

  // Each job finds the files that the failed one before it has left.
  TEST_CASE_FIXTURE(GlooRanks, "Gloo names a rank that stays away, dies or leaves") {
    check_absent_rank_is_named(alone);
    CHECK(files() > 1);
    check_faults(alone);
    survive<PeerError>(two_hosts, "rank 2 left", Seconds(3), [](auto&) { (void)raise(SIGKILL); });
  }

  TEST_CASE_FIXTURE(GlooRanks, "a rank that dies while all wait for a late one is named") {
    const SharedNumber told;
    thrown<PeerError>("rank 1 was ended by signal 14", [&] {
      run_processes(2, [&](const Processes& rank) {
        if (rank.rank() == 1) alarm(2);
        const auto error = thrown<PeerError>("its process has ended", [&] {
          small_reducer(Gloo(rank.rank(), 3, folder.path, {"lo"}), Seconds(5));
        });
        *told += error.ranks() == std::vector{1} ? 1 : 0;
      });
    });
    CHECK(*told == 1U);
  }

  TEST_CASE_FIXTURE(GlooRanks, "ranks that disagree about their number are told so") {
    for (const int larger : {0, 1}) {
      thrown<MismatchError>("is one of 3", [&] {
        run_processes(2, [&](const Processes& rank) {
          small_reducer(Gloo(rank.rank(), rank.rank() == larger ? 3 : 2, folder.path, {"lo"}));
        });
      });
    }
  }

  TEST_CASE_FIXTURE(GlooRanks, "a rank that is short of descriptors gives all a ResourceError") {
    CHECK_NOTHROW(run_processes(3, [&](const Processes& rank) {
      const auto few = static_cast<rlim_t>(entries("/proc/self/fd") + 8);
      const rlimit limit{few, few};
      if (rank.rank() == 1) setrlimit(RLIMIT_NOFILE, &limit);
      thrown<ResourceError>("ulimit -n", [&] { small_reducer(end(rank)); });
    }));
  }

  TEST_CASE_FIXTURE(GlooRanks, "duplicates leave no descriptor and no thread behind") {
    CHECK_NOTHROW(run_processes(2, [&](const Processes& rank) {
      const Gloo first = end(rank);
      const std::ptrdiff_t descriptors = entries("/proc/self/fd");
      for (int i = 0; i < 5; ++i) {
        AnyReducer reducer = small_reducer(first.duplicate());
        step(reducer);
      }
      expect(entries("/proc/self/fd") == descriptors);
      // A thread is listed for a moment after it has been joined.
      for (int look = 0; look < 200 && entries("/proc/self/task") > 1; ++look) usleep(10'000);
      expect(entries("/proc/self/task") == 1);
    }));
  }

  TEST_CASE_FIXTURE(GlooRanks,
                    "with no interface, Gloo listens on the address of the host's name") {
    // Namespaces need root. In a new network no name server can be asked.
    const auto rename_host = [](const std::string& name, int more_namespaces) {
      unsetenv("GLOO_SOCKET_IFNAME");
      return unshare(CLONE_NEWUTS | more_namespaces) == 0 &&
             sethostname(name.data(), name.size()) == 0;
    };
    CHECK_NOTHROW(run_processes(2, [&](const Processes& rank) {
      if (!rename_host("localhost", 0)) return;
      AnyReducer reducer = small_reducer(Gloo(rank.rank(), 2, folder.path));
      step(reducer);
      expect(rename_host("host.invalid", CLONE_NEWNET));
      // A rank that hears of its peer's failure first has it in the same words.
      thrown<Error>("'host.invalid', has no address to listen on",
                    [&] { small_reducer(Gloo(rank.rank(), 2, folder.path)); });
    }));
  }

  TEST_CASE_FIXTURE(GlooRanks, "bad arguments of Gloo are named") {
    thrown<UsageError>("2 ranks has no rank 2", [&] { Gloo(2, 2, folder.path); });
    thrown<UsageError>("0 ranks has no rank 0", [&] { Gloo(0, 0, folder.path); });
    thrown<UsageError>("not 65537", [&] { Gloo(0, 65'537, folder.path); });
    thrown<UsageError>("need a folder", [] { Gloo(0, 2, ""); });
    thrown<UsageError>("'nope' is no network interface",
                       [&] { Gloo(0, 2, folder.path, {"nope"}); });
    const std::string file = folder.path + "/file";
    std::ofstream(file).put('x');
    const auto error =
        thrown<BackendError>("(Not a directory)", [&] { small_reducer(Gloo(0, 2, file, {"lo"})); });
    CHECK(doctest::String(error.what()) == doctest::Contains(file.c_str()));
  }
}

}  // namespace
}  // namespace forked
