// A rank dies at each collective in turn: of the job's start, of a recovery and of a join, and of
// the two steps after each.

#include "elastic/checks.hpp"
#include "elastic/faulty_backend.hpp"
#include "support/summing_wire.hpp"

namespace elastic_test {
namespace {

using Moment = Fault::Moment;

Ranks without(Ranks ranks, int one) {
  std::erase(ranks, one);
  return ranks;
}

/// A job that comes to the generation in which a rank is to die.
struct Scene {
  int founders = 0;
  Ranks ranks;  ///< Of that generation. Those from `founders` on join.
  std::uint64_t generation = 1;
  std::optional<int> first_victim{};  ///< It dies in step 1.
  Script script{};
  Expectation expected{};

  /// Its collectives, with no fault.
  struct Counts {
    std::size_t setup = 0;
    std::size_t all = 0;
  };

  [[nodiscard]] Counts rehearse() const {
    const auto injector = std::make_shared<Injector>(0, std::vector<Fault>{});
    Counts counts;
    CHECK(fault_in(play({}, reaches(ranks, generation), injector, &counts.setup), expected) == "");
    counts.all = injector->count(generation);
    CHECK(counts.setup > 0);
    CHECK(counts.all >= counts.setup + (2 * trained));
    return counts;
  }

  [[nodiscard]] std::vector<History> play(const Fault& fault) const {
    return play({fault}, reaches(without(ranks, fault.victim), generation + 1), nullptr, nullptr);
  }

 private:
  std::vector<History> play(const std::vector<Fault>& faults, const Settled& settled,
                            const std::shared_ptr<Injector>& counter, std::size_t* setup) const {
    const ElasticGroup group = elastic_threads(founders);
    Lives lives(group);
    for (int rank = 0; rank < std::max(founders, ranks.back() + 1); ++rank) {
      Script own = script;
      own.settled = settled;
      own.is_newcomer = rank >= founders;
      if (rank == first_victim) own.mid_step = dies_at(1);
      const bool counts = counter && rank == 0;
      if (counts) {
        own.before_step = [&](Elastic& /*job*/, std::uint64_t /*step*/) {
          if (*setup == 0) *setup = counter->count(generation);
        };
      }
      lives.start(rank, own,
                  with_faults(group, counts ? counter : std::make_shared<Injector>(rank, faults)));
    }
    return lives.await_all();
  }
};

/// Until the others have its parameters, the job cannot do without rank 0.
bool never_started(const std::vector<History>& lives, const Fault& fault) {
  if (fault.generation > 1 || fault.victim != 0) return false;
  return std::all_of(lives.begin() + 1, lives.end(), [](const History& life) {
    return life.steps.empty() &&
           life.ending<JoinError>().find("first rank was lost") != std::string::npos;
  });
}

void check_fault(const Scene& scene, const Scene::Counts& counts, const Fault& fault) {
  INFO(fault.text());
  const std::vector<History> lives = scene.play(fault);
  CHECK(lives[static_cast<std::size_t>(fault.victim)].ending<Killed>() == "killed");
  // The last collective of a set-up is the one after which a survivor may be in the next step.
  const bool in_setup = fault.index + (fault.moment == Moment::after ? 1 : 0) < counts.setup;
  if (in_setup && never_started(lives, fault)) return;
  CHECK(fault_in(lives, scene.expected) == "");

  const Ranks survivors = without(scene.ranks, fault.victim);
  const std::ptrdiff_t earlier = scene.first_victim ? 1 : 0;
  for (const int rank : survivors) {
    const History& life = lives[static_cast<std::size_t>(rank)];
    INFO("rank ", rank);
    CHECK(life.ending() == "");
    CHECK((!life.steps.empty() && life.steps.back().ranks == survivors));
    CHECK(life.dropped() <= earlier + (in_setup ? 0 : 1));
    if (fault.index >= counts.setup) CHECK(life.dropped() == earlier + 1);
  }
}

/// Each of the victims dies before a collective, or after it with the collective failing on no
/// survivor, on the first, or on all but the first. Early in a set-up, where nothing is decided,
/// the four ways take turns.
void kill_at_each_collective(const Scene& scene, const Ranks& victims) {
  const Scene::Counts counts = scene.rehearse();
  std::vector<std::function<void()>> jobs;
  for (const int victim : victims) {
    const Ranks others = without(scene.ranks, victim);
    const std::array<Ranks, 4> unreached{{{}, {}, {others[0]}, without(others, others[0])}};
    for (std::size_t index = 0; index < counts.all; ++index) {
      for (std::size_t way = 0; way < 4; ++way) {
        if (index + 2 < counts.setup && (index + std::size_t(victim)) % 4 != way) continue;
        const Fault fault{scene.generation, index, victim,
                          way == 0 ? Moment::before : Moment::after, unreached[way]};
        jobs.emplace_back([&, fault] { check_fault(scene, counts, fault); });
      }
    }
  }
  side_by_side(jobs);
}

TEST_CASE("a death at any collective costs one step at most, and the survivors stay equal") {
  kill_at_each_collective({3, {0, 1, 2}}, {0, 2});
}

TEST_CASE("a second death at any collective of the recovery is survived too") {
  kill_at_each_collective({4, {0, 2, 3}, 2, 1}, {0, 3});
}

TEST_CASE("the source, a bystander or the newcomer may die at any collective of a join") {
  kill_at_each_collective({2, {0, 1, 2}, 2}, {0, 1, 2});
}

TEST_CASE("a wire's state has the steps that counted and no others, wherever a rank dies") {
  const Script script{.build = on_wire(support::Summing{})};
  kill_at_each_collective({3, {0, 1, 2}, 1, {}, script, {.sums_steps = true}}, {2});
}

TEST_CASE("the job's last step counts on a rank that is left behind, even below min_ranks") {
  const Scene scene{3, {0, 1, 2}, 1, {}, {.min_ranks = 3}};
  const Fault fault{1, scene.rehearse().all - 1, 2, Moment::after, {1}};
  const ElasticGroup group = elastic_threads(3);
  Lives lives(group);
  for (const int rank : scene.ranks) {
    lives.start(rank, scene.script,
                with_faults(group, std::make_shared<Injector>(rank, std::vector{fault})));
  }
  CHECK(fault_in(lives.await_all()) == "");
  for (const std::size_t rank : {0, 1}) {
    check_survived(lives.await(rank), 0);
    CHECK(lives.await(rank).steps.size() == 2);
  }
}

}  // namespace
}  // namespace elastic_test
