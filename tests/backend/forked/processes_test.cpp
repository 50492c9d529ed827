#include <sys/resource.h>
#include <sys/stat.h>

#include "backend/forked/contract.hpp"
#include "support/heap.hpp"

namespace forked {
namespace {

backend::Any duplicate(const Processes& rank) { return rank.duplicate(); }

/// The bytes of memory that the job's file holds.
std::int64_t job_bytes() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    struct stat status{};
    if (std::filesystem::read_symlink(entry, ignored).string().starts_with("/memfd:gradsync-job") &&
        stat(entry.path().c_str(), &status) == 0) {
      return status.st_blocks * 512;
    }
  }
  throw std::logic_error("the job has no file");
}

TEST_SUITE("processes") {
  TEST_CASE("Processes passes the backend suite") { check_conformance(duplicate); }

  TEST_CASE("random schedules on Processes match a float64 reference") {
    check_property(duplicate, 3, 7);
    for (const int ranks : {1, 2, 5}) check_property(duplicate, ranks, 37);
  }

  TEST_CASE("Processes gives the bits of Threads") { check_same_bits_as_threads(duplicate); }

  TEST_CASE("Processes names a rank that dies, leaves or stays away") {
    check_faults(duplicate);
    check_absent_rank_is_named(duplicate);
  }

  TEST_CASE("a rank that ends before it builds its reducer is named at once") {
    const auto error = thrown<PeerError>("rank 1 left: its process has ended", [] {
      run_processes(3, [](Processes end) {
        if (end.rank() != 1) small_reducer(std::move(end), Seconds(3));
      });
    });
    CHECK(error.ranks() == std::vector{1});
  }

  TEST_CASE("ranks in different collectives all get a MismatchError") {
    CHECK_NOTHROW(run_processes(3, [](Processes end) {
      backend::Channel channel(std::move(end), {});
      std::vector<float> values(channel.rank() == 1 ? 9 : 8);
      thrown<MismatchError>("different collectives", [&] { channel.broadcast(values, 0); });
    }));
  }

  TEST_CASE("a backend serves one reducer, and its duplicates serve others at the same time") {
    CHECK_NOTHROW(run_processes(2, [](Processes end) {
      Processes& moved = end;
      AnyReducer first = small_reducer(std::move(end));
      thrown<UsageError>("Give each reducer a duplicate", [&] { small_reducer(std::move(moved)); });
      AnyReducer second = small_reducer(moved.duplicate());
      std::thread other([&] { step(second); });
      step(first);
      other.join();
    }));
  }

  TEST_CASE("a steady step allocates nothing, and a reducer's memory goes back to the system") {
    CHECK_NOTHROW(run_processes(2, [](Processes end) {
      const Processes spare = end.duplicate();
      std::vector<float> flat(300'000);
      const std::vector<float> gradient(flat.size(), 1);
      std::vector<Parameter> model{{"shared", {300'000}}, {"staged", {300'000}}};
      model[1].gradient = flat.data();
      AnyReducer reducer(model, std::move(end));
      const auto allocations_after = [&](int steps) {
        for (int i = 0; i < steps; ++i) {
          for (const ParamId id : {1, 0}) reducer.add(id, gradient);
          reducer.finish();
          reducer.clear();
        }
        return support::heap_allocations();
      };
      const std::size_t warm = allocations_after(3);
      expect(allocations_after(5) == warm);

      for (int i = 0; i < 20; ++i) small_reducer(spare.duplicate());
      allocations_after(1);
      expect(job_bytes() < std::int64_t{2} << 20U, cat(job_bytes()));
    }));
  }

  TEST_CASE("a limit on shared memory is a ResourceError") {
    thrown<ResourceError>("shared memory (File too large)", [] {
      run_processes(2, [](Processes end) {
        const rlimit limit{100'000, 100'000};
        setrlimit(RLIMIT_FSIZE, &limit);
        small_reducer(std::move(end));
      });
    });
  }
}

}  // namespace
}  // namespace forked
