// Who goes on, who stops, and what each is told.

#include <latch>

#include "elastic/checks.hpp"

namespace elastic_test {
namespace {

std::vector<History> with_deaths(int size, const Script& script,
                                 const std::map<int, std::uint64_t>& last_steps) {
  Lives lives(elastic_threads(size));
  for (int rank = 0; rank < size; ++rank) {
    Script own = script;
    if (last_steps.contains(rank)) own.mid_step = dies_at(last_steps.at(rank));
    lives.start(rank, own);
  }
  return lives.await_all();
}

void check_change(const MembershipChange& got, const MembershipChange& expected) {
  CHECK(got.generation == expected.generation);
  CHECK(got.step == expected.step);
  CHECK(got.ranks == expected.ranks);
  CHECK(got.lost == expected.lost);
  CHECK(got.joined == expected.joined);
}

TEST_CASE("each change is reported and logged, in the ranks' original numbers") {
  std::vector<std::string> log;
  Script script;
  script.edit = [&](auto& /*parameters*/, auto& /*elastic*/, Options& options) {
    options.wait.log = [&](std::string_view text) {
      if (text.starts_with("rank 2:")) log.emplace_back(text);
    };
  };
  script.before_step = [](Elastic& job, std::uint64_t /*step*/) {
    const Ranks ranks = job.ranks();
    CHECK(std::cmp_equal(ranks.size(), job.reducer().size()));
    CHECK(ranks.at(static_cast<std::size_t>(job.reducer().rank())) == job.rank());
  };
  const auto lives = death_and_return(elastic_threads(3), 0, script);
  check_return(lives, 0);
  REQUIRE(lives[3].changes.size() == 1);
  const MembershipChange back{3, lives[3].steps.at(0).step, {0, 1, 2}, {}, {0}};
  check_change(lives[3].changes[0], back);
  for (const std::size_t rank : {1, 2}) {
    REQUIRE(lives[rank].changes.size() == 3);
    check_change(lives[rank].changes[0], {1, 0, {0, 1, 2}});
    check_change(lives[rank].changes[1], {2, 3, {1, 2}, {0}});
    check_change(lives[rank].changes[2], back);
  }
  REQUIRE(log.size() == 2);
  CHECK_MESSAGE(log[0].find("lost rank 0") != std::string::npos, log[0]);
  CHECK_MESSAGE(log[1].find("gained rank 0") != std::string::npos, log[1]);
}

TEST_CASE("below min_ranks the others stop with their parameters whole") {
  const auto lives = with_deaths(4, {reaches({}), 3}, {{3, 1}, {0, 3}});
  CHECK(fault_in(lives) == "");
  for (const std::size_t rank : {1, 2}) {
    check_ending<MembershipError>(lives[rank], "min_ranks is 3");
    CHECK(lives[rank].steps.size() == 3);
  }
}

TEST_CASE("the dead do not count towards a majority, so with min_ranks 1 a single rank goes on") {
  for (const int survivor : {0, 1}) {
    const auto lives = with_deaths(2, {reaches({survivor})}, {{1 - survivor, 1}});
    CHECK(fault_in(lives) == "");
    check_survived(lives[static_cast<std::size_t>(survivor)], 1);
  }
  const auto lives = with_deaths(4, {reaches({2})}, {{0, 1}, {1, 1}, {3, 1}});
  CHECK(fault_in(lives) == "");
  check_survived(lives[2], 1);
}

/// Long enough for set-up on a loaded machine.
constexpr Seconds short_deadline{3};

Hook sleeps_until(std::latch& woken) {
  return [&woken](Elastic& /*job*/, std::uint64_t step) {
    if (step == 1) woken.wait();
  };
}

void stalled_rank_is_voted_out_and_returns() {
  std::latch woken(1);
  Lives lives(elastic_threads(3));
  Script script{.settled = reaches({0, 1, 2}, 3), .deadline = short_deadline};
  Script stalled = script;
  stalled.mid_step = sleeps_until(woken);
  lives.start(0, stalled);
  lives.start(1, script);
  Script waker = script;
  waker.before_step = [&](Elastic& /*job*/, std::uint64_t step) {
    if (step == 4) woken.count_down();
  };
  lives.start(2, waker);
  check_ending<MembershipError>(lives.await(0), "voted out");
  CHECK(lives.await(0).steps.size() == 1);
  script.is_newcomer = true;
  lives.start(0, script);
  check_return(lives.await_all(), 0);
}

void half_of_the_ranks_cannot_go_on(int size) {
  std::latch woken(1);
  Lives lives(elastic_threads(size));
  for (int rank = 0; rank < size; ++rank) {
    lives.start(rank, {.settled = reaches({}),
                       .deadline = short_deadline,
                       .mid_step = rank < size / 2 ? Hook() : sleeps_until(woken)});
  }
  for (int rank = 0; rank < size / 2; ++rank) lives.await(static_cast<std::size_t>(rank));
  woken.count_down();  // nor may this half go on, though the other has ended by now
  CHECK(fault_in(lives.await_all()) == "");
  for (const History& life : lives.await_all()) {
    check_ending<MembershipError>(life, "no majority");
    CHECK(life.steps.size() == 1);
  }
}

void missing_founder_is_named() {
  Lives lives(elastic_threads(3));
  lives.start(0, {.deadline = short_deadline});
  check_ending<JoinError>(lives.await(0), "It lacks ranks 1, 2");
}

void rank_that_is_taken_is_not_admitted() {
  std::atomic<bool> done = false;
  std::latch running(1);
  Lives lives(elastic_threads(1));
  lives.start(0, {.settled = [&](const MembershipChange& /*now*/) { return done.load(); },
                  .before_step =
                      [&](Elastic& /*job*/, std::uint64_t step) {
                        if (step == 0) running.count_down();
                      }});
  running.wait();
  lives.start(0, {.deadline = Seconds(1), .is_newcomer = true});
  check_ending<JoinError>(lives.await(1), "It has a rank of that number");
  done = true;
  check_survived(lives.await(0), 0);
  CHECK(lives.await(0).changes.size() == 1);
}

TEST_CASE("at the deadline a majority votes out a stalled rank, and nothing less goes on") {
  side_by_side({stalled_rank_is_voted_out_and_returns, [] { half_of_the_ranks_cannot_go_on(2); },
                [] { half_of_the_ranks_cannot_go_on(4); }, missing_founder_is_named,
                rank_that_is_taken_is_not_admitted});
}

TEST_CASE("ranks beyond the job's first size join, and cost no step") {
  Lives lives(elastic_threads(1));
  for (const int rank : {0, 2, 5})
    lives.start(rank, {.settled = reaches({0, 2, 5}), .is_newcomer = rank > 0});
  CHECK(fault_in(lives.await_all()) == "");
  for (const History& life : lives.await_all()) check_survived(life, 0);
}

TEST_CASE("after a job has finished, a restarted rank is turned away and a new job can start") {
  ElasticGroup group = elastic_threads(2);
  for (int job = 0; job < 2; ++job) {
    Lives lives(group);
    for (const int rank : {0, 1}) lives.start(rank, {});
    CHECK(fault_in(lives.await_all()) == "");
  }
  group.restarted = true;
  check_ending<JoinError>(Trainer(1, {.deadline = Seconds(0.5)}).run(group),
                          "a job that has finished");
}

/// Each rank checks the replicas in every step, and `odd` changes a weight in step 1.
std::vector<History> with_drift(int size, int odd, const Ranks& rest) {
  Lives lives(elastic_threads(size));
  for (int rank = 0; rank < size; ++rank) {
    lives.start(rank, {.settled = reaches(rest),
                       .edit = [](auto& /*parameters*/, auto& /*elastic*/,
                                  Options& options) { options.check_replicas_every = 1; },
                       .before_step =
                           [=](Elastic& job, std::uint64_t step) {
                             if (rank == odd && step == 1)
                               ++job.reducer().parameters()[0].values().as<float>()[0];
                           }});
  }
  return lives.await_all();
}

TEST_CASE("a minority whose weights have drifted leaves alone, and with no majority all are told") {
  const auto lives = with_drift(3, 0, {1, 2});
  check_ending<DriftError>(lives[0], "goes on without rank 0");
  CHECK(fault_in({lives[1], lives[2]}) == "");
  for (const std::size_t rank : {1, 2}) check_survived(lives[rank], 1);
  for (const History& life : with_drift(2, 0, {1})) check_ending<DriftError>(life, "'w0'");
}

TEST_CASE("an interrupted rank leaves, and the others go on") {
  std::atomic<bool> interrupted = false;
  std::latch gone(1);
  Lives lives(elastic_threads(2));
  lives.start(0, {.settled = reaches({0}), .mid_step = sleeps_until(gone)});
  lives.start(1,
              {.settled = reaches({0}),
               .edit =
                   [&](auto& /*parameters*/, auto& /*elastic*/, Options& options) {
                     options.wait.interrupted = [&] { return interrupted.load(); };
                   },
               .mid_step = [&](Elastic& /*job*/, std::uint64_t step) { interrupted = step == 1; }});
  check_ending<AbortedError>(lives.await(1), "step 1");
  gone.count_down();
  CHECK(fault_in(lives.await_all()) == "");
  check_survived(lives.await(0), 1);
}

}  // namespace
}  // namespace elastic_test
