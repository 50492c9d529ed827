// Bad arguments, calls out of order, and steps that end without gradients for another reason than
// a fault.

#include <gradsync/adamw.hpp>
#include <gradsync/bucketing/sharded.hpp>
#include <gradsync/sharded_optimizer.hpp>

#include "elastic/checks.hpp"

namespace elastic_test {
namespace {

using doctest::Contains;

/// One rank with one weight.
struct OneWeight {
  float weight = 0;
  std::vector<Parameter> model{{.name = "w", .shape = {1}, .data = &weight}};
  std::vector<float> gradient{3};
  ElasticGroup group = elastic_threads(1);

  void build(ElasticOptions elastic = {}, Options options = {}) const {
    const Elastic job(model, group, std::move(elastic), std::move(options));
  }
};

TEST_CASE_FIXTURE(OneWeight, "bad arguments are refused, and leave the group usable") {
  const auto refused = [&](ElasticOptions elastic, const char* words) {
    CHECK_THROWS_WITH_AS(build(std::move(elastic)), Contains(words), UsageError);
  };
  refused({.min_ranks = 0}, "min_ranks is 0");
  refused({.min_ranks = 2}, "min_ranks is 2");
  refused({.save = [] { return std::vector<std::byte>(); }}, "both save and load");
  refused({.load = [](auto /*bytes*/) {}}, "both save and load");
  refused({.state = {{"m", {nullptr, 1, DType::f32}}}}, "'m' has no memory");
  refused({.state = {{"m", {&weight, 1, DType::f32, Memory::cuda}}}}, "needs a device_backend");
  CHECK_THROWS_WITH_AS(build({}, {.wait = {.deadline = Seconds(0)}}), Contains("positive"),
                       UsageError);
  CHECK_THROWS_WITH_AS(Elastic(model, {}), Contains("is empty"), UsageError);
  CHECK_THROWS_WITH_AS(Elastic(model, elastic_threads(0)), Contains("0 ranks"), UsageError);
  CHECK_THROWS_WITH_AS(Elastic({{"v", {1}}}, group), Contains("'v' has no data"), UsageError);
  CHECK_THROWS_WITH_AS(Elastic({model[0], model[0]}, group), Contains("'w'"), UsageError);
  for (const int rank : {-1, limits::ranks}) {
    group.rank = rank;
    refused({}, "there can be no rank");
  }
  group.rank = 0;
  CHECK_NOTHROW(build());
}

TEST_CASE_FIXTURE(OneWeight, "sharded bucketing and a sharded optimizer are refused") {
  CHECK_THROWS_WITH_AS(Elastic(model, group, {}, {}, bucketing::Sharded<>{}),
                       Contains("sharded bucketing"), UsageError);
  Elastic job(model, group);
  CHECK_THROWS_WITH_AS(ShardedOptimizer(job.reducer(), adamw(job.reducer())),
                       Contains("lost with a rank"), UsageError);
  job.reducer().add(0, gradient);
  CHECK(job.finish());
}

TEST_CASE_FIXTURE(OneWeight, "a step that was ended on the reducer itself is refused") {
  for (const int good_steps : {0, 1, 2}) {
    for (const bool abandons : {false, true}) {
      Elastic job(model, group);
      for (int step = 0; step < good_steps; ++step) job.abandon();
      job.reducer().add(0, gradient);
      abandons ? job.reducer().abandon() : job.reducer().finish();
      CHECK_THROWS_WITH_AS(job.begin_step(), Contains("on the reducer itself"), UsageError);
      CHECK_THROWS_WITH_AS(job.finish(), Contains("on the reducer itself"), UsageError);
    }
  }
}

TEST_CASE_FIXTURE(OneWeight, "join is refused, and a weight of zero takes its place") {
  Elastic job(model, group);
  CHECK_THROWS_WITH_AS(job.reducer().join([](const StepReport& /*report*/) {}),
                       Contains("set_weight(0)"), UsageError);
  job.reducer().set_weight(0);
  CHECK_FALSE(job.finish());
  CHECK(job.begin_step() == 1);
}

TEST_CASE_FIXTURE(OneWeight, "a finish that is refused has no effect") {
  Elastic job(model, group);
  Slot slot = job.reducer().slot(0);
  CHECK_THROWS_WITH_AS(job.finish(), Contains("slot"), UsageError);
  slot.view().as<float>()[0] = 5;
  slot.commit();
  CHECK(job.finish());
  CHECK(job.reducer().gradient(0).as<float>()[0] == 5);
  job.reducer().clear();
  CHECK(job.begin_step() == 1);
}

TEST_CASE_FIXTURE(OneWeight, "begin_step is refused while a join would lose gradients") {
  Elastic job(model, group);
  job.reducer().add(0, gradient);
  CHECK_THROWS_WITH_AS(job.begin_step(), Contains("first contribution"), UsageError);
  CHECK(job.finish());
  CHECK_THROWS_WITH_AS(job.begin_step(), Contains("after clear"), UsageError);
  job.reducer().add(0, gradient);
  CHECK(job.finish());
  CHECK(job.reducer().gradient(0).as<float>()[0] == 6);
  job.reducer().clear();
  CHECK(job.begin_step() == 2);
}

TEST_CASE_FIXTURE(OneWeight, "begin_step is refused while a join would lose a declaration") {
  Elastic job(model, group, {}, {.metrics = {{"loss"}}});
  SUBCASE("weight") { job.reducer().set_weight(0); }
  SUBCASE("tag") { job.reducer().set_tag(0); }
  SUBCASE("metric") { job.reducer().set_metric(0, 0); }
  CHECK_THROWS_WITH_AS(job.begin_step(), Contains("Set them after begin_step"), UsageError);
  job.abandon();
  CHECK(job.begin_step() == 1);
}

TEST_CASE("an abandoned or rejected step counts as one, and changes no membership") {
  const ElasticGroup group = elastic_threads(2);
  run_threads(2, [&](const backend::Threads& end) {
    OneWeight own;
    own.group = group;
    own.group.rank = end.rank();
    int changes = 0;
    Elastic job(own.model, own.group, {.on_change = [&](const auto& /*change*/) { ++changes; }}, {},
                bucketing::BySize{}, precision::Native<>{}, unused::Forbid{});
    job.reducer().add(0, own.gradient);
    if (end.rank() == 0) CHECK_FALSE(job.finish());
    if (end.rank() == 1) job.abandon();
    CHECK(job.reducer().report().abandoned_by == Ranks{1});
    CHECK(job.begin_step() == 1);
    if (end.rank() == 0) job.reducer().add(0, own.gradient);
    CHECK_THROWS_AS(job.finish(), UnusedParameterError);
    CHECK(job.begin_step() == 2);
    job.reducer().add(0, own.gradient);
    CHECK(job.finish());
    CHECK(changes == 1);
  });
}

TEST_CASE("once rank 0 is gone, reports and errors have the original numbers") {
  const ElasticGroup group = elastic_threads(3);
  run_threads(3, [&](const backend::Threads& end) {
    OneWeight own;
    own.model[0].name = "rank 1";
    own.group = group;
    own.group.rank = end.rank();
    Elastic job(own.model, own.group, {}, Ending::options(Seconds(60)), bucketing::BySize{},
                precision::Native<>{}, unused::Forbid{});
    ReducerBase& reducer = job.reducer();
    job.abandon();
    if (end.rank() == 0) return;
    CHECK_FALSE(job.finish());
    CHECK(reducer.explain().starts_with("step 1: abandoned by rank 0."));
    CHECK(reducer.report().metrics.size() == 1);

    end.rank() == 2 ? job.abandon() : (void)job.finish();
    CHECK(reducer.report().abandoned_by == Ranks{2});
    if (end.rank() == 1) reducer.add(0, own.gradient);
    try {
      (void)job.finish();
      FAIL("the step was not rejected");
    } catch (const UnusedParameterError& error) {
      CHECK(error.ranks() == Ranks{2});
      CHECK(error.what() == Contains("'rank 1' got no gradient on rank 2 "));
    }
    reducer.add(0, own.gradient);
    reducer.set_tag(static_cast<std::uint64_t>(end.rank()) * 10);
    CHECK_THROWS_WITH_AS(job.finish(), Contains("is 10 on rank 1, but differs on rank 2"),
                         MismatchError);
  });
}

TEST_CASE("after its membership has ended, a rank's calls throw the same error") {
  const ElasticGroup group = elastic_threads(2);
  run_threads(2, [&](const backend::Threads& end) {
    OneWeight own;
    own.group = group;
    own.group.rank = end.rank();
    Elastic job(own.model, own.group, {.min_ranks = 2});
    if (end.rank() == 1) return;
    const Contains why("min_ranks is 2");
    job.reducer().add(0, own.gradient);
    CHECK_THROWS_WITH_AS(job.finish(), why, MembershipError);
    CHECK_THROWS_WITH_AS(job.begin_step(), why, MembershipError);
    CHECK_THROWS_WITH_AS(job.abandon(), why, MembershipError);
    CHECK_THROWS_WITH_AS(job.reducer().add(0, own.gradient), why, MembershipError);
    CHECK_THROWS_WITH_AS(job.reducer().clear(), why, MembershipError);
  });
}

}  // namespace
}  // namespace elastic_test
