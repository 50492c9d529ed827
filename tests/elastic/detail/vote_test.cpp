// The vote, against a model of what the members can have done before it and will do after it.

#include <doctest/doctest.h>

#include <gradsync/elastic/detail/vote.hpp>
#include <set>

#include "support/numbers.hpp"

namespace vote_test {
namespace {

using namespace gradsync::detail::elastic;
using support::Random;

constexpr std::uint64_t seeds = 2000;

Token token_of(int rank) { return 100 + static_cast<Token>(rank); }

/// A generation whose members hold the state, and have all checked in from one step.
struct Election {
  explicit Election(std::size_t size, Task task = Task::step) {
    for (int rank = 0; std::cmp_less(rank, size); ++rank) {
      last.members.push_back({.rank = rank, .token = token_of(rank), .role = Role::holder});
      ballots.push_back({last.members.back(), CheckIn{.task = task}});
    }
  }

  [[nodiscard]] Vote vote() const { return {last, ballots}; }
  [[nodiscard]] std::vector<int> chosen() const { return ranks_of(vote().result({}).members); }

  Generation last{.number = 7, .founded = 3};
  std::vector<Ballot> ballots;
};

/// The operations that every member runs. A set-up or an admission comes between two of them.
struct Program {
  explicit Program(Random& random) {
    for (int i = 0; i < 6; ++i) tasks.push_back(random.chance(70) ? Task::step : Task::collective);
    tasks.push_back(Task::step);
  }

  [[nodiscard]] Progress before(std::uint64_t operation) const {
    const auto end = tasks.begin() + static_cast<std::ptrdiff_t>(operation);
    return {operation, static_cast<std::uint64_t>(std::count(tasks.begin(), end, Task::step))};
  }

  /// What a member does with the vote's result.
  struct Sequel {
    std::uint64_t rebuilds_at = 0;
    std::optional<std::uint64_t> dropped{};
    bool operator==(const Sequel&) const = default;
  };

  [[nodiscard]] Sequel sequel(const CheckIn& says, Progress resume) const {
    const bool is_between = says.task == Task::setup || says.task == Task::admission;
    if (is_between && says.progress.steps == resume.steps) return {resume.steps};
    std::uint64_t next = says.progress.operations;
    if (!is_between && next < resume.operations) ++next;
    while (tasks.at(next) == Task::collective) ++next;  // they are repeated until they succeed
    return {before(next).steps + 1, next};
  }

  std::vector<Task> tasks;
};

TEST_CASE("after any vote the survivors keep what a rank has used, and drop the same step") {
  std::set<std::tuple<bool, bool, bool>> kinds;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    INFO("seed ", seed);
    Random random(seed);
    const Program program(random);
    const std::uint64_t at = random.below(5);
    const bool in_setup = random.chance(25);  // that comes before operation `at`
    const bool admission_follows = !in_setup && random.chance(25);
    // A barrier lets a member pass only when all have prepared.
    const bool all_prepared = random.chance(60);
    bool passed = false;
    Election election(2 + random.below(4));
    const std::size_t witness = random.below(election.ballots.size());
    std::vector<CheckIn> survivors;
    for (Ballot& one : election.ballots) {
      CheckIn says{in_setup ? Task::setup : program.tasks[at], program.before(at),
                   all_prepared || random.chance(60)};
      if (all_prepared && random.chance(40)) {
        passed = true;
        const std::uint64_t next = in_setup ? at : at + 1;
        says = {admission_follows ? Task::admission : program.tasks[next], program.before(next)};
      }
      one.check_in = says;
      one.dead = &one != &election.ballots[witness] && random.chance(35);
      if (one.dead && random.chance(70)) one.check_in.reset();
      if (!one.dead) survivors.push_back(says);
    }

    const Generation next = election.vote().result({});
    REQUIRE(next.members.size() == survivors.size());
    REQUIRE((next.number == 8 && next.founded == 3));
    const Program::Sequel first = program.sequel(survivors[0], next.resume);
    REQUIRE(first.rebuilds_at == next.resume.steps);
    for (const CheckIn& says : survivors) {
      REQUIRE(program.sequel(says, next.resume) == first);
      const bool keeps_own = says.progress.operations < next.resume.operations;
      REQUIRE((!keeps_own || (says.prepared && says.task != Task::setup)));
    }
    if (passed && !in_setup) REQUIRE(next.resume.operations > at);
    if (in_setup && !passed) REQUIRE_FALSE(first.dropped);
    kinds.emplace(in_setup, passed, next.resume.operations > at);
  }
  CHECK(kinds.size() == 5);  // all that can be
}

TEST_CASE("a side goes on only with min_ranks, and a majority of those not known to be dead") {
  enum Fate : std::uint8_t { here, beyond_reach, dead, left, outvoted };
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    INFO("seed ", seed);
    Random random(seed, 1);
    Election election(1 + random.below(7));
    std::array<std::size_t, 5> counts{};
    for (Ballot& one : election.ballots) {
      const auto fate = one.member.rank == 0 || random.chance(30) ? here : Fate(random.below(5));
      ++counts[fate];
      if (fate == beyond_reach || (fate != here && random.chance(50))) one.check_in.reset();
      // One that was outvoted may have ended since. It was on the other side all the same.
      one.dead = fate == dead || (fate == outvoted && random.chance(50));
      if (fate == outvoted) one.farewell = {Farewell::Kind::outvoted};
      if (fate == left)
        one.farewell = {random.chance(50) ? Farewell::Kind::finished : Farewell::Kind::failed};
    }
    const std::size_t least = 1 + random.below(3);
    const bool may =
        counts[here] >= least && counts[here] > counts[beyond_reach] + counts[outvoted];
    REQUIRE(election.vote().obstacle(token_of(0), static_cast<int>(least)).empty() == may);
    REQUIRE(election.chosen().size() == counts[here]);
  }
}

TEST_CASE("the chosen can all reach each other, and one that is cut off goes alone") {
  for (std::uint64_t seed = 0; seed < seeds / 4; ++seed) {
    INFO("seed ", seed);
    Random random(seed, 2);
    const std::size_t size = 3 + random.below(4);
    Election election(size);
    const auto cut = [&](std::size_t from, std::size_t to) {
      if (from != to) election.ballots[from].check_in->unreachable.push_back(token_of(int(to)));
    };
    const std::size_t victim = random.below(size);
    const bool inward = random.chance(50);
    for (std::size_t other = 0; other < size; ++other)
      inward ? cut(other, victim) : cut(victim, other);
    REQUIRE(election.chosen().size() == size - 1);
    REQUIRE(election.vote().obstacle(token_of(int(victim)), 1).starts_with("it is cut off"));

    for (int more = 0; more < 3; ++more) {
      const std::size_t from = random.below(size);
      cut(from, random.below(size));
    }
    const std::vector<int> chosen = election.chosen();
    REQUIRE(chosen.size() + 4 >= size);
    for (const int from : chosen) {
      const CheckIn& says = *election.ballots[std::size_t(from)].check_in;
      for (const int to : chosen) REQUIRE_FALSE(contains(says.unreachable, token_of(to)));
    }
  }
}

TEST_CASE("a rank that makes other calls than the rest is left out, and is told why") {
  Election election(3);
  election.ballots[0].check_in->task = Task::collective;
  CHECK(election.chosen() == std::vector{1, 2});
  CHECK(election.vote().obstacle(token_of(0), 1).find("same calls") != std::string::npos);

  for (const std::size_t late : {1, 2}) election.ballots[late].member.role = Role::newcomer;
  CHECK(election.chosen() == std::vector{0});  // newcomers go, however many they are
  CHECK(election.vote().obstacle(token_of(0), 1) == "");
}

TEST_CASE("a newcomer has no vote until it may have the state, and founders need the first rank") {
  Election joining(2, Task::setup);
  joining.ballots[1] = {{1, token_of(1)}};
  CHECK(joining.vote().obstacle(token_of(0), 1) == "");
  joining.ballots[1].check_in = CheckIn{.task = Task::setup, .role = Role::newcomer};
  CHECK(joining.chosen() == std::vector{0});
  joining.ballots[1].check_in.reset();
  joining.ballots[0].check_in->task = Task::step;
  CHECK(joining.vote().obstacle(token_of(0), 1).find("no majority") != std::string::npos);

  Election founding(2, Task::setup);
  founding.ballots[0].dead = true;
  founding.ballots[1].check_in->role = Role::founder;
  CHECK(founding.vote().obstacle(token_of(1), 1).find("first rank") != std::string::npos);
}

TEST_CASE("the last applicant for a free rank is admitted, if all are at a boundary and reach it") {
  Election election(2, Task::admission);
  const std::vector<Member> applicants{{4, 1}, {4, 2}, {1, 3}, {2, 4}, {5, 5}, {6, 6}};
  election.ballots[0].check_in->applicants = {1, 2, 3, 4, 5, 6};
  election.ballots[1].check_in->applicants = {1, 2, 3, 4};  // the last has come after its look
  election.ballots[1].check_in->unreachable = {5};
  const Generation next = election.vote().result(applicants);
  REQUIRE(ranks_of(next.members) == std::vector{0, 1, 2, 4});
  CHECK(next.members[1].token == token_of(1));
  CHECK(next.members[3].token == 2);
  CHECK(next.members[3].role == Role::newcomer);
  CHECK(next.refused == std::vector<Token>{5});

  election.ballots[0].check_in->task = Task::step;
  CHECK(ranks_of(election.vote().result(applicants).members) == std::vector{0, 1});
}

}  // namespace
}  // namespace vote_test
