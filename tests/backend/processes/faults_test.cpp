// Each case is a job of its own, of four ranks. It meets its fault on every kind of backend at
// once.

#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <memory>
#include <set>

#include "backend/processes/faults.hpp"
#include "gradsync/adapter_access.hpp"

namespace processes {
namespace {

constexpr int victim = 2;

/// A group of the other ranks, which shares no communicator with the victim.
MPI_Comm survivors() { return group_of(rank_in() != victim); }

void check_new_reducers_work(MPI_Comm comm) {
  for (const Kind kind : {Kind::mpi, Kind::shared}) {
    AnyReducer reducer(layers(3, 100'000), make_backend(kind, comm));
    check_whole_step(reducer);
  }
}

std::set<std::string> files_in_shm() {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/shm")) {
    const std::string name = entry.path().filename();
    if (name.find("gradsync") != std::string::npos) names.insert(name);
  }
  return names;
}

const std::vector<Kind> all_kinds{Kind::mpi, Kind::native, Kind::shared, Kind::two_hosts};

TEST_SUITE("faults") {
  TEST_CASE("killed: survivors name the rank, go on as a new group, and find nothing left") {
    MPI_Comm others = survivors();
    const std::set<std::string> files = files_in_shm();
    {
      Doomed doomed(all_kinds);
      CHECK_FALSE(shared_mappings().empty());
      for (const std::string& line : shared_mappings()) CHECK(line.ends_with("(deleted)"));
      doomed.begin_step();
      if (rank_in() == victim) (void)std::raise(SIGKILL);
      doomed.check_death_is_named(victim);
    }
    CHECK(shared_mappings().empty());
    CHECK(files_in_shm() == files);
    CHECK(detail::mpi_lost_a_rank);
    check_new_reducers_work(others);
  }

  TEST_CASE("stopped: survivors name the rank, and it fails too when it resumes") {
    MPI_Comm others = survivors();
    int process = getpid();
    MPI_Bcast(&process, 1, MPI_INT, victim, MPI_COMM_WORLD);
    auto doomed = std::make_unique<Doomed>(all_kinds);
    doomed->begin_step();
    if (rank_in() == victim) {
      (void)std::raise(SIGSTOP);
      doomed->check_late_rank_fails();
    } else {
      doomed->check_timeouts({victim});
      doomed.reset();
      check_new_reducers_work(others);
      meet(others);
      if (rank_in() == 0) kill(process, SIGCONT);
    }
    meet();
    check_new_reducers_work(MPI_COMM_WORLD);
  }

  TEST_CASE("absent: survivors name every rank that never finishes") {
    const bool absent = rank_in() == 0 || rank_in() == 3;
    Doomed doomed(all_kinds);
    doomed.begin_step();
    if (!absent) doomed.check_timeouts({0, 3});
    meet();
    if (absent) doomed.check_late_rank_fails();
  }

  TEST_CASE("destroyed: a reducer that ends in mid-step does not wait, and its peers name it") {
    for (const Kind kind : {Kind::mpi, Kind::native, Kind::shared, Kind::two_hosts}) {
      for (const int leaver : {0, 3}) {
        INFO(name_of(kind), ", rank ", leaver, " leaves");
        auto reducer = std::make_unique<AnyReducer>(layers(4, 100'000), make_backend(kind),
                                                    Options{}, bucket_each(100'000));
        check_whole_step(*reducer);
        reducer->clear();
        if (rank_in() == leaver) {
          backward(*reducer, 2);  // these buckets are in flight, and no peer has begun
          std::this_thread::sleep_for(std::chrono::milliseconds(20));
          reducer.reset();
        }
        meet();
        if (rank_in() == leaver) continue;
        const auto error = thrown_by<PeerError>([&] {
          backward(*reducer, 4);
          reducer->finish();
        });
        CHECK(error.ranks() == std::vector{leaver});
        CHECK(error.step() == 1U);
      }
    }
    check_new_reducers_work(MPI_COMM_WORLD);
  }

  TEST_CASE("destroyed: shared memory tells of a reducer that ends between steps") {
    for (const Kind kind : {Kind::shared, Kind::two_hosts}) {
      for (const bool in_broadcast : {false, true}) {
        INFO(name_of(kind), in_broadcast ? ", in a broadcast" : ", in a step");
        auto reducer = std::make_unique<AnyReducer>(layers(2, 1000), make_backend(kind),
                                                    Options{.wait = {.deadline = Seconds(20)}});
        check_whole_step(*reducer);
        if (rank_in() == victim) {
          reducer.reset();
        } else {
          std::array<float, 1> value{};
          const auto error = thrown_by<PeerError>([&] {
            in_broadcast ? AdapterAccess(*reducer).channel().broadcast(value, victim)
                         : check_whole_step(*reducer);
          });
          CHECK(error.ranks() == std::vector{victim});
          CHECK(mentions(error.what(), "its reducer was destroyed"));
        }
        meet();
      }
    }
  }

  TEST_CASE("finished: a rank that exits fails only the collectives that it has not completed") {
    struct SlowOnRankZero : backend::Mpi {
      void broadcast(View view, int root, Watch& watch) {
        Mpi::broadcast(view, root, watch);
        for (int turn = 0; rank() == 0 && turn < 150; ++turn) {
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
          watch.check();
        }
      }
    };
    backend::SharedMemory end{SlowOnRankZero()};
    Watch watch({.deadline = Seconds(20)});
    end.open(watch);
    std::array<float, 1> value{};
    end.broadcast(value, 0, watch);
    if (rank_in() == victim) _exit(0);
    std::array<std::uint64_t, 1> word{};
    CHECK(thrown_by<PeerError>([&] { end.combine_bits(word, watch); }).ranks() ==
          std::vector{victim});
  }

  TEST_CASE("disagreeing: ranks with different tags or parameters all get the same error") {
    for (const Kind kind : all_kinds) {
      INFO(name_of(kind));
      const auto build = [&] { AnyReducer(layers(2, rank_in() == 1 ? 9 : 8), make_backend(kind)); };
      CHECK(mentions(thrown_by<MismatchError>(build).what(), "layer0"));
      AnyReducer reducer(layers(2, 8), make_backend(kind));
      reducer.set_tag(rank_in() == victim ? 11 : 12);
      backward(reducer, 2);
      CHECK(mentions(thrown_by<MismatchError>([&] { reducer.finish(); }).what(), "tag"));
    }
  }

  TEST_CASE("late: a message after a timeout reaches no memory that a caller may have freed") {
    backend::Mpi mpi;
    Watch patient;
    mpi.open(patient);
    std::vector<float> callers(1000, float(mpi.rank()));
    if (mpi.rank() != 0) {
      Buffer allocated = mpi.allocate(4000, patient);
      const View target = mpi.rank() == 1 ? View(allocated.get(), 1000, DType::f32) : callers;
      Watch hasty({.deadline = Seconds(0.05), .log = [](std::string_view) {}});
      CHECK_THROWS_AS(mpi.broadcast(target, 0, hasty), TimeoutError);
      const std::weak_ptr<void> watcher = std::exchange(allocated, {});
      CHECK_FALSE(watcher.expired());
    }
    meet();
    if (mpi.rank() == 0) mpi.broadcast(callers, 0, patient);
    meet();
    CHECK(callers == std::vector<float>(1000, float(mpi.rank())));
  }

  TEST_CASE("unbuilt: the others' constructors end at the deadline") {
    if (rank_in() != victim) {
      const Options hasty{.wait = {.deadline = Seconds(0.2), .log = [](std::string_view) {}}};
      const auto build = [&] { AnyReducer(layers(1, 1), make_backend(Kind::shared), hasty); };
      CHECK(mentions(thrown_by<TimeoutError>(build).what(), "set-up"));
    } else {
      detail::mpi_lost_a_rank = true;  // the others will not be in MPI_Finalize
    }
  }
}

}  // namespace
}  // namespace processes
