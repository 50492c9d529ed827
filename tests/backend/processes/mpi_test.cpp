#include <array>
#include <memory>

#include "backend/processes/count_sends.hpp"
#include "backend/processes/training.hpp"

namespace processes {
namespace {

TEST_SUITE("eight ranks") {
  TEST_CASE("Mpi refuses a null communicator and a chunk that it cannot use") {
    CHECK(mentions(thrown_by<UsageError>([] { backend::Mpi{MPI_COMM_NULL}; }).what(), "NULL"));
    for (const std::size_t chunk : {0UL, 100UL, 1UL << 31U}) {
      const auto build = [&] { backend::Mpi(MPI_COMM_WORLD, {.chunk_bytes = chunk}); };
      CHECK(mentions(thrown_by<UsageError>(build).what(), "not " + std::to_string(chunk)));
    }
  }

  TEST_CASE("Mpi refuses calls out of order and ranks out of range, and stays usable") {
    backend::Mpi mpi;
    Watch watch;
    std::array<float, 1> value{1};
    const View view = value;
    CHECK_THROWS_AS(mpi.broadcast(view, 0, watch), UsageError);
    mpi.open(watch);
    CHECK_THROWS_AS(mpi.open(watch), UsageError);
    CHECK_THROWS_AS(mpi.broadcast(view, mpi.size(), watch), UsageError);
    const int me = mpi.rank();
    for (const auto& ranks : {std::vector<int>{}, {me + 1}, {me, me}, {me, 99}, {-1, me}}) {
      CHECK_THROWS_AS(mpi.all_reduce_among(ranks, {&view, 1}, 1, watch), UsageError);
    }
    mpi.all_reduce({&view, 1}, 1, watch);
    CHECK(value[0] == float(mpi.size()));
  }

  TEST_CASE("Mpi counts the data that it gives MPI to send, broadcasts included") {
    on_ranks(5, [](MPI_Comm comm) {
      backend::Any mpi = make_backend(Kind::mpi, comm, 256);
      Watch watch;
      mpi.open(watch);
      std::vector<float> values(1000, 1);
      std::vector<float> rows(5000);
      const View view = values;
      const std::array<std::size_t, 6> bounds{0, 10, 10, 500, 700, 1000};
      const std::size_t before = bytes_given_to_mpi();
      mpi.broadcast(view, 0, watch);
      // The root of a binomial tree of five has three children, and rank 2 has one.
      CHECK(mpi.total_bytes_sent() == (mpi.rank() == 0 ? 12000 : mpi.rank() == 2 ? 4000 : 0));
      mpi.all_reduce({&view, 1}, 1, watch);
      mpi.all_to_all(view, bounds, rows, watch);
      mpi.reduce_scatter(view, bounds, 1, watch);
      mpi.all_gather(view, bounds, watch);
      CHECK(mpi.total_bytes_sent() == bytes_given_to_mpi() - before);
    });
  }

  TEST_CASE("shared memory counts what passes within a host, and what crosses to another") {
    on_ranks(4, [](MPI_Comm comm) {
      for (const Kind kind : {Kind::shared, Kind::two_hosts}) {
        backend::Any shared = make_backend(kind, comm);
        Watch watch;
        shared.open(watch);
        constexpr std::size_t bytes = std::size_t{1} << 16U;
        const Buffer memory = shared.allocate(bytes, watch);
        const View view(memory.get(), bytes / 4, DType::f32);
        shared.all_reduce({&view, 1}, 1, watch);
        // On two hosts: half is read by the neighbour, half crosses, and half is written back.
        CHECK(shared.total_bytes_sent() == 3 * bytes / 2);
        shared.broadcast(view, 0, watch);
        using Children = std::array<std::size_t, 4>;  // the root itself on one host, or MPI's tree
        const auto children = kind == Kind::shared ? Children{3, 0, 0, 0} : Children{2, 0, 1, 0};
        CHECK(shared.total_bytes_sent() ==
              (3 * bytes / 2) + (children[static_cast<std::size_t>(shared.rank())] * bytes));
      }
    });
  }

  TEST_CASE("the manual's reducer averages over shared memory and MPI") {
    const std::vector<Parameter> parameters = layers(2, 100);
    const gradsync::backend::MpiSession session;
    gradsync::Reducer reducer(parameters,
                              gradsync::backend::SharedMemory(gradsync::backend::Mpi()));
    check_whole_step(reducer);
  }

  TEST_CASE("a backend that was moved into a reducer cannot be given to another") {
    SharedMpi end{backend::Mpi()};
    AnyReducer first(layers(1, 1), std::move(end));
    // NOLINTNEXTLINE(bugprone-use-after-move)
    CHECK_THROWS_AS(AnyReducer(layers(1, 1), std::move(end)), UsageError);
    check_whole_step(first);
  }

  TEST_CASE("ranks with different MpiOptions all get a MismatchError") {
    const std::size_t chunk = rank_in() == 5 ? 128 : 64;
    const auto build = [&] { AnyReducer(layers(1, 1), backend::Mpi(MPI_COMM_WORLD, {chunk})); };
    CHECK(mentions(thrown_by<MismatchError>(build).what(), "MpiOptions"));
  }

  TEST_CASE("the program's own messages and a second reducer do not mix with a reducer's") {
    int stray = -1;
    MPI_Request wildcard = MPI_REQUEST_NULL;
    MPI_Irecv(&stray, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &wildcard);
    AnyReducer a(layers(4, 500), backend::Mpi(), {}, bucket_each(500));
    AnyReducer b(layers(3, 70), backend::Mpi(), {}, bucket_each(70));
    ReducerBase& first = rank_in() % 2 == 0 ? a : b;
    ReducerBase& second = rank_in() % 2 == 0 ? b : a;
    for (ReducerBase* reducer : {&first, &second}) {
      backward(*reducer, reducer->parameters().size());
      reducer->start_finish();
    }
    first.wait();
    second.wait();
    CHECK(has_mean_of_ranks(a));
    CHECK(has_mean_of_ranks(b));
    const int own = 42;
    MPI_Send(&own, 1, MPI_INT, rank_in(), 0, MPI_COMM_WORLD);
    MPI_Wait(&wildcard, MPI_STATUS_IGNORE);
    CHECK(stray == own);
  }

  TEST_CASE("a rank that leaves after its part of a collective fails only the next one") {
    on_ranks(4, [](MPI_Comm comm) {
      backend::Mpi mpi(comm);
      Watch watch;
      mpi.open(watch);
      // Rank 1 needs only the root. Rank 3 gets the value through rank 2, which is late.
      std::array<float, 1> value{float(mpi.rank() + 7)};
      if (mpi.rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(100));
      mpi.broadcast(value, 0, watch);
      CHECK(value[0] == 7);
      if (mpi.rank() == 1) return mpi.abort("it has had enough");
      const auto error = thrown_by<PeerError>([&] {
        std::array<std::uint64_t, 1> word{};
        mpi.combine_bits(word, watch);
      });
      CHECK(error.ranks() == std::vector{1});
      CHECK(mentions(error.what(), "it has had enough"));
    });
  }
}

TEST_CASE("Mpi says how to start MPI if it is not running or has no threads" *
          doctest::test_suite("before MPI")) {
  const auto build = [] { backend::Mpi(); };
  CHECK(mentions(thrown_by<UsageError>(build).what(), "MpiSession"));
  MPI_Init(nullptr, nullptr);
  {
    const backend::MpiSession guest;
  }
  CHECK(mentions(thrown_by<UsageError>(build).what(), "MPI_THREAD_MULTIPLE"));
  MPI_Finalize();
  CHECK_THROWS_AS(backend::MpiSession(), UsageError);
}

}  // namespace
}  // namespace processes
