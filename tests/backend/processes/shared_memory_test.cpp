#include <sys/resource.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>
#include <latch>
#include <optional>

#include "backend/processes/count_sends.hpp"
#include "backend/processes/training.hpp"

namespace processes {
namespace {

/// Lowers a resource limit of this process for a while.
class LoweredLimit {
 public:
  LoweredLimit(int resource, rlim_t value) : resource_(resource) {
    getrlimit(resource, &before_);
    const rlimit lowered{value, before_.rlim_max};
    REQUIRE(setrlimit(resource, &lowered) == 0);
  }
  LoweredLimit(const LoweredLimit&) = delete;
  ~LoweredLimit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

/// A reducer on shared memory, and the warnings that it has logged.
struct Logged {
  explicit Logged(std::size_t elements, MPI_Comm comm = MPI_COMM_WORLD)
      : reducer(layers(2, elements), make_backend(Kind::shared, comm),
                {.wait = {.log = [this](std::string_view text) { warnings.emplace_back(text); }}}) {
  }

  /// Runs a step. Returns whether its gradients went through MPI.
  bool steps_through_mpi() {
    const std::size_t before = bytes_given_to_mpi();
    check_whole_step(reducer);
    return bytes_given_to_mpi() > before;
  }

  void check_fallback(const std::string& cause, bool to_mpi = true) {
    CHECK(steps_through_mpi() == to_mpi);
    REQUIRE(warnings.size() == (reducer.rank() == 0 ? 1 : 0));
    if (reducer.rank() == 0) CHECK(mentions(warnings[0], cause));
  }

  std::vector<std::string> warnings;
  AnyReducer reducer;
};

TEST_SUITE("eight ranks") {
  TEST_CASE("a step on one host sends nothing through the inner backend") {
    Logged shared(5000);
    CHECK_FALSE(shared.steps_through_mpi());
    CHECK(shared.warnings.empty());
  }

  TEST_CASE("neither a block in the caller's layout nor its own memory needs the inner backend") {
    for (const bool in_block : {true, false}) {
      std::vector<float> own(2000);
      std::vector<Parameter> model = layers(2, 999);
      for (ParamId id = 0; id < 2; ++id) {
        if (in_block) model[id].block_offset = id * 1001;
        if (!in_block) model[id].gradient = &own[id * 1001];
      }
      AnyReducer reducer(model, make_backend(Kind::shared), {.metrics = {{"rank", Combine::max}}});
      const std::size_t before = bytes_given_to_mpi();
      reducer.set_metric(0, reducer.rank());
      check_whole_step(reducer);
      CHECK(bytes_given_to_mpi() == before);
      CHECK(reducer.report().metrics[0] == 7);
      CHECK(Collectives(reducer).sum(reducer.rank()) == 28);
    }
  }

  TEST_CASE("ranks in different collectives all get a MismatchError") {
    for (const Kind kind : {Kind::shared, Kind::two_hosts}) {
      backend::Any end = make_backend(kind);
      Watch watch;
      end.open(watch);
      const Buffer memory = end.allocate(1024, watch);
      const View view(memory.get(), end.rank() == 6 ? 100 : 200, DType::f32);
      CHECK_THROWS_AS(end.all_reduce({&view, 1}, 1, watch), MismatchError);
    }
  }

  TEST_CASE("an inner backend that is chosen at run time shares memory across hosts too") {
    const std::string host = std::to_string(rank_in() % 2);
    AnyReducer reducer(layers(3, 1000),
                       backend::SharedMemory(backend::Any(backend::Mpi()), {host}));
    CHECK_FALSE(shared_mappings().empty());
    check_whole_step(reducer);
  }

  TEST_CASE("each host gets as many senders as the smallest has ranks") {
    const std::array<std::uint64_t, 7> keys{9, 4, 9, 9, 4, 1, 1};
    const detail::HostMap second(keys, 4);
    CHECK(second.neighbours == std::vector{1, 4});
    CHECK(second.hosts == 3);
    CHECK(second.senders == 2);
    CHECK(second.cross_host_ranks == std::vector{2, 4, 6});
    CHECK(detail::HostMap(keys, 3).cross_host_ranks.empty());
  }
}

TEST_SUITE("fallback") {
  TEST_CASE("a rank that lacks shared memory moves all to staging or to MPI, with one warning") {
    // The first limit refuses even the staging areas, and the second only the gradients' memory.
    for (const rlim_t limit : {rlim_t{1000}, rlim_t{1'000'000}}) {
      std::optional<LoweredLimit> lowered;
      if (rank_in() == 0) lowered.emplace(RLIMIT_FSIZE, limit);
      Logged shared(200'000);
      lowered.reset();
      shared.check_fallback("rank 0 could not create shared memory", limit == 1000);
    }
  }

  TEST_CASE("more than the host has is a ResourceError, and the backend stays usable") {
    backend::Any end = make_backend(Kind::shared);
    Watch watch({.log = [](std::string_view) {}});
    end.open(watch);
    CHECK_THROWS_AS(end.allocate(std::size_t{1} << 60U, watch), ResourceError);
    const Buffer memory = end.allocate(4, watch);
    const View view(memory.get(), 1, DType::f32);
    view.as<float>()[0] = 1;
    end.all_reduce({&view, 1}, 1, watch);
    CHECK(view.as<float>()[0] == float(end.size()));
  }

  TEST_CASE("shared memory is private to the user, has no name, and is opened only by its token") {
    const detail::MemoryFile file(4096, 1);
    detail::MemoryFile::Address address = file.address();
    struct stat status{};
    REQUIRE(fstat(static_cast<int>(address.descriptor), &status) == 0);
    CHECK((status.st_mode & 0777U) == 0600U);
    CHECK(status.st_nlink == 0);
    CHECK(status.st_blocks * 512 >= 4096);

    *static_cast<char*>(file.map().get()) = 'x';
    CHECK(*static_cast<char*>(detail::MemoryFile(address).map().get()) == 'x');
    ++address.token;
    CHECK_THROWS_AS(detail::MemoryFile{address}, std::system_error);
  }

  TEST_CASE("a gradient that outlives its reducer keeps only its own rank's memory") {
    Owner kept;
    View gradient;
    {
      Logged shared(5000);
      check_whole_step(shared.reducer);
      kept = shared.reducer.storage(0);
      gradient = shared.reducer.gradient(0);
    }
    CHECK(gradient.as<float>()[4999] == doctest::Approx((size_in() + 1) / 2.0));
    CHECK(shared_mappings().size() == 1);
    kept.reset();
    CHECK(shared_mappings().empty());
  }
}

/// Threads stand for any inner backend that has no subgroups.
using SharedThreads = backend::SharedMemory<backend::Threads>;
static_assert(SlicingBackend<SharedThreads> && SlicingBackend<SharedMpi>);

TEST_SUITE("over threads") {
  TEST_CASE("an inner backend with no subgroups carries everything once there are two hosts") {
    for (const int hosts : {1, 2}) {
      std::array<bool, 4> right{};
      std::array<bool, 4> mapped{};
      run_threads(4, [&](backend::Threads end) {
        const auto rank = static_cast<std::size_t>(end.rank());
        const std::string host = std::to_string(end.rank() % hosts);
        AnyReducer reducer(layers(3, 1000), SharedThreads(std::move(end), {host}));
        mapped[rank] = !shared_mappings().empty();
        backward(reducer, 3);
        reducer.finish();
        right[rank] = has_mean_of_ranks(reducer);
      });
      CHECK(right == std::array{true, true, true, true});
      CHECK(std::count(mapped.begin(), mapped.end(), true) == (hosts == 1 ? 4 : 0));
    }
  }

  TEST_CASE("backend::Any tells which capabilities it has, and passes poll on") {
    struct Polled : backend::Threads {
      static void poll() { throw PeerError("polled"); }
    };
    CHECK_THROWS_AS(backend::Any(Polled()).poll(), PeerError);
    CHECK_FALSE(backend::Any(backend::Threads()).sums_subgroups());
    CHECK(backend::Any(backend::Mpi()).sums_subgroups());
  }

  TEST_CASE("backend::Any counts a subgroup's sum for a backend that counts nothing") {
    struct Uncounted : backend::Threads {
      void total_bytes_sent() = delete;
      static void all_reduce_among(std::span<const int> /*ranks*/, std::span<const View> /*views*/,
                                   double /*scale*/, Watch& /*watch*/) {}
    };
    backend::Any any = Uncounted();
    std::vector<float> values(100);
    const View view = values;
    Watch watch;
    any.all_reduce_among(std::array{0, 2, 4, 6}, {&view, 1}, 1, watch);
    CHECK(any.total_bytes_sent() == 600);  // a ring of four sends 3/4 of 400 bytes twice
  }

  TEST_CASE("the roll call names only the absent rank, wherever the others wait") {
    for (const bool shared : {true, false}) {
      std::array<std::vector<int>, 3> missing;
      std::latch done(3);
      run_threads(3, [&](backend::Threads inner) {
        SharedThreads end(std::move(inner));
        Watch patient;
        end.open(patient);
        std::array<std::uint64_t, 1> word{};
        Watch hasty({.deadline = Seconds(1), .log = [](std::string_view) {}});
        try {
          if (end.rank() != 1)
            shared ? end.combine_bits(word, hasty) : (void)end.allocate(4, hasty);
        } catch (const TimeoutError&) {
          missing[static_cast<std::size_t>(end.rank())] = end.roll_call();
        }
        done.arrive_and_wait();
      });
      CHECK(missing[0] == std::vector{1});
      CHECK(missing[2] == std::vector{1});
    }
  }
}

TEST_CASE("gradients larger than /dev/shm are shared all the same" *
          doctest::test_suite("small /dev/shm")) {
  REQUIRE(std::filesystem::space("/dev/shm").capacity <= 64U << 20U);
  Logged shared(5'000'000);
  CHECK_FALSE(shared.steps_through_mpi());
  CHECK(shared.warnings.empty());
}

TEST_CASE("ranks that cannot see each other's processes use MPI, with one warning" *
          doctest::test_suite("own process ids")) {
  Logged(5000).check_fallback("could not map the memory of a rank on its host");
}

TEST_CASE("ranks in containers with their own host names use MPI, with one warning" *
          doctest::test_suite("own host names")) {
  Logged(5000).check_fallback("different containers");
}

}  // namespace
}  // namespace processes
