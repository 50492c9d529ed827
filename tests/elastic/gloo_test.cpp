// Ranks that are processes. A death is a SIGKILL, which only the probes and the sockets tell of.

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <gradsync/elastic/gloo.hpp>

#include "elastic/checks.hpp"

namespace elastic_test {
namespace {

/// Forks the lives of one job. Each leaves its history in a file.
class ForkedLives {
 public:
  ForkedLives(int size, bool shared_memory) : size_(size), shared_memory_(shared_memory) {
    REQUIRE(mkdtemp(folder_.data()) != nullptr);
  }
  ForkedLives(const ForkedLives&) = delete;
  ~ForkedLives() { std::filesystem::remove_all(folder_); }

  [[nodiscard]] const std::string& folder() const { return folder_; }
  void set_shared_memory(bool on) { shared_memory_ = on; }
  void set_size(int size) { size_ = size; }

  pid_t start(int rank, const Script& script) const {
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child > 0) return child;
    (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
    write(Trainer(rank, script).run(elastic_gloo(rank, size_, folder_, {"lo"}, shared_memory_)));
    _exit(0);
  }

  /// A life that was killed has no steps. Any other error comes back as an `Error` with its text.
  [[nodiscard]] History await(pid_t child) const {
    int status = 0;
    REQUIRE(waitpid(child, &status, 0) == child);
    History life;
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) return life;
    REQUIRE(status == 0);
    std::ifstream file(path(child));
    std::string ending;
    std::getline(file, ending);
    if (!ending.empty()) life.error = std::make_exception_ptr(Error(ending));
    file >> life.rank;
    read(file, life.last_state);
    for (Record one; file >> one.step >> one.counted; life.steps.push_back(one)) {
      read(file, one.ranks);
      read(file, one.state);
    }
    return life;
  }

 private:
  [[nodiscard]] std::string path(pid_t child) const { return cat(folder_, "/history-", child); }

  void write(const History& life) const {
    std::ofstream file(path(getpid()));
    file.precision(9);  // which gives a float's bits back
    const auto put = [&](const auto& items) {
      file << ' ' << items.size();
      for (const auto item : items) file << ' ' << item;
    };
    file << life.ending() << '\n' << life.rank;
    put(life.last_state);
    for (const Record& one : life.steps) {
      file << '\n' << one.step << ' ' << one.counted;
      put(one.ranks);
      put(one.state);
    }
  }

  template <class T>
  static void read(std::istream& file, std::vector<T>& items) {
    std::size_t count = 0;
    file >> count;
    items.resize(count);
    for (T& item : items) file >> item;
  }

  std::string folder_ = std::filesystem::temp_directory_path() / "gradsync elastic.XXXXXX";
  int size_;
  bool shared_memory_;
};

Hook raises_at(int signal, std::uint64_t last) {
  return [=](Elastic& /*job*/, std::uint64_t step) {
    if (step == last) (void)std::raise(signal);
  };
}

TEST_SUITE("processes") {
  TEST_CASE("a killed process costs one step and comes back, with and without shared memory") {
    for (const bool shared_memory : {false, true}) {
      for (const int victim : {0, 2}) {
        INFO("shared memory ", shared_memory, ", victim ", victim);
        const ForkedLives job(3, shared_memory);
        // The deadline is past the test's own limit, so no survivor can have waited for it.
        Script script{.settled = reaches({0, 1, 2}, 3), .min_ranks = 2, .deadline = Seconds(3600)};
        std::vector<pid_t> children;
        for (int rank = 0; rank < 3; ++rank) {
          script.mid_step = rank == victim ? raises_at(SIGKILL, 2) : Hook();
          children.push_back(job.start(rank, script));
        }
        std::vector<History> lives(4);
        CHECK(job.await(children[std::size_t(victim)]).last_state.empty());
        script.mid_step = {};
        script.is_newcomer = true;
        lives[3] = job.await(job.start(victim, script));
        for (std::size_t rank = 0; rank < 3; ++rank) {
          if (std::cmp_not_equal(rank, victim)) lives[rank] = job.await(children[rank]);
        }
        check_return(lives, victim);
      }
    }
  }

  TEST_CASE("a killed process is known to be dead, so one of two goes on") {
    const ForkedLives job(2, true);
    const pid_t first = job.start(0, {.settled = reaches({1}), .mid_step = raises_at(SIGKILL, 1)});
    const History survivor = job.await(job.start(1, {.settled = reaches({1})}));
    CHECK(job.await(first).last_state.empty());
    CHECK(fault_in({survivor}) == "");
    check_survived(survivor, 1);
  }

  TEST_CASE("a process that differs in its use of shared memory is refused by name") {
    for (const int size : {1, 2}) {  // so rank 1 is a newcomer, and then one of the first ranks
      INFO("size ", size);
      ForkedLives job(size, true);
      const std::string done = job.folder() + "/done";
      const pid_t first = job.start(
          0, {.settled =
                  [&](const MembershipChange& /*any*/) { return std::filesystem::exists(done); },
              .deadline = Seconds(3)});
      job.set_shared_memory(false);
      check_ending<Error>(job.await(job.start(1, {.deadline = Seconds(3)})),
                          "has Gloo alone where the running job has shared memory");
      const std::ofstream marker(done);
      const History life = job.await(first);
      CHECK(life.ending() == "");
      CHECK(std::ranges::all_of(life.steps, &Record::counted));
    }
  }

  TEST_CASE("once its folder is emptied, a job without its first ranks ends no further step") {
    ForkedLives job(1, true);
    const auto never = [](const MembershipChange& /*any*/) { return false; };
    const std::string running = job.folder() + "/running";
    const pid_t first =
        job.start(0, {.settled = never, .mid_step = [&](Elastic& own, std::uint64_t /*step*/) {
                        const std::ofstream marker(running);
                        if (own.ranks().size() == 2) (void)std::raise(SIGKILL);
                      }});
    while (!std::filesystem::exists(running)) std::this_thread::sleep_for(Seconds(0.01));
    SUBCASE("the newcomer was told the first size") {}
    SUBCASE("it was told a larger one") { job.set_size(2); }
    int steps_alone = 0;
    const Hook empty_folder = [&](Elastic& own, std::uint64_t /*step*/) {
      if (own.ranks().size() == 2) return;
      if (++steps_alone > 3) (void)std::raise(SIGKILL);  // it should have stopped
      for (const auto& entry : std::filesystem::directory_iterator(job.folder()))
        std::filesystem::remove_all(entry);
    };
    const History life =
        job.await(job.start(1, {.settled = never, .is_newcomer = true, .mid_step = empty_folder}));
    CHECK(job.await(first).last_state.empty());
    check_ending<Error>(life, "has lost the job's keys");
    CHECK(std::ranges::none_of(life.steps, &Record::counted));
  }

  TEST_CASE("a stopped process is not taken for dead, and is voted out only by a majority") {
    // The two jobs wait for their deadlines at once.
    const std::array<ForkedLives, 2> jobs{{{2, false}, {3, true}}};
    std::array<std::vector<pid_t>, 2> children;
    for (std::size_t i = 0; i < 2; ++i) {
      for (int rank = 0; std::cmp_less(rank, i + 2); ++rank) {
        children[i].push_back(
            jobs[i].start(rank, {.settled = reaches({1, 2}),
                                 .deadline = Seconds(4),
                                 .mid_step = rank == 0 ? raises_at(SIGSTOP, 1) : Hook()}));
      }
    }
    for (std::size_t i = 0; i < 2; ++i) {
      std::vector<History> lives(i + 2);
      for (std::size_t rank = 1; rank < i + 2; ++rank)
        lives[rank] = jobs[i].await(children[i][rank]);
      REQUIRE(kill(children[i][0], SIGCONT) == 0);
      lives[0] = jobs[i].await(children[i][0]);
      CHECK(fault_in(lives) == "");
      check_ending<Error>(lives[0], i == 0 ? "no majority" : "voted out");
      i == 0 ? check_ending<Error>(lives[1], "no majority") : check_survived(lives[1], 1);
    }
  }
}

TEST_CASE("a Gloo group needs a folder and an interface that exists") {
  CHECK_THROWS_WITH_AS(elastic_gloo(0, 1, ""), doctest::Contains("folder"), UsageError);
  CHECK_THROWS_WITH_AS(elastic_gloo(0, 1, "unused", {"nothing0"}), doctest::Contains("nothing0"),
                       UsageError);
}

}  // namespace
}  // namespace elastic_test
