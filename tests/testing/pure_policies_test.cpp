#include <array>
#include <gradsync/gradsync.hpp>
#include <thread>

#include "testing/verdicts.hpp"

namespace conformance {
namespace {

/// A good plan, after `edit`.
struct Edited {
  std::function<void(Plan&, const PlanInput&)> edit;

  [[nodiscard]] Plan plan(const PlanInput& input) const {
    Plan plan = bucketing::BySize{64, 64}.plan(input);
    edit(plan, input);
    return plan;
  }
};

struct Judging {
  std::function<Verdict(const Absence&)> judge;
};

struct BadPlan {
  const char* words;
  std::function<void(Plan&)> edit;
};

struct BadShards {
  const char* words;
  std::vector<Shard> shards;
};

const std::vector<Parameter> small_model{{"a", {10}}, {"b", {200}}, {"c", {10}, DType::f64}};

/// Every rank must get a `PlanError` with these words.
void check_refused(const bucketing::Any& policy, const std::string& words) {
  run_threads(2, [&](backend::Threads end) {
    std::string message;
    try {
      Reducer(small_model, std::move(end), {}, policy);
    } catch (const PlanError& error) {
      message = error.what();
    }
    CHECK_MESSAGE(message.find(words) != std::string::npos, words, " is not in: ", message);
  });
}

TEST_CASE("every built-in bucketing and unused-parameter policy passes its suite") {
  const bucketing::Groups groups{{{31, 2}, {}, {7, 8, 9}}};
  for (const bucketing::Any& inner : std::vector<bucketing::Any>{
           bucketing::BySize{}, bucketing::BySize{1 << 22, 1}, bucketing::ByArrival{}, groups}) {
    check_passes(testing::check_bucketing(inner));
  }
  check_passes(testing::check_bucketing(bucketing::Sharded{bucketing::ByArrival{}}));
  check_passes(testing::check_bucketing(bucketing::Sharded{groups, bucketing::even_shards}));
  check_passes(testing::check_bucketing(bucketing::Groups{{{2, 0}}}, small_model));
  check_passes(testing::check_unused(unused::KeepAbsent{}));
  check_passes(testing::check_unused(unused::ZeroFill{}));
  check_passes(testing::check_unused(unused::Forbid{}));
}

TEST_CASE("an invalid plan fails the suite, and is a PlanError on every rank of a reducer") {
  // The good plan is c, then b in four pieces, then a.
  for (const BadPlan& bad : std::vector<BadPlan>{
           {"'a' has 10 elements in no bucket", [](Plan& plan) { plan.pop_back(); }},
           {"is empty", [](Plan& plan) { plan.emplace_back(); }},
           {"has parameter 3, but there are 3", [](Plan& plan) { plan[0][0].id = 3; }},
           {"in a bucket already", [](Plan& plan) { plan.push_back(plan[0]); }},
           {"'b' has a piece of 64 elements at 64",
            [](Plan& plan) { std::swap(plan[1], plan[2]); }},
           {"'c' has a piece of 11 elements", [](Plan& plan) { ++plan[0][0].count; }},
           {"'c' has a piece of 0 elements", [](Plan& plan) { plan[0][0].count = 0; }},
           {"'a' is fp32, but shares bucket 0", [](Plan& plan) { plan[0].push_back(plan[5][0]); }},
       }) {
    const Edited policy{[&](Plan& plan, const PlanInput&) { bad.edit(plan); }};
    check_breaks(testing::check_bucketing(policy, small_model), "exactly once", bad.words);
    check_refused(policy, bad.words);
  }
}

TEST_CASE("invalid shards fail the suite, and are a PlanError on every rank of a reducer") {
  for (const BadShards& bad : std::vector<BadShards>{
           {"'a' has a shard on rank -1", {{-1, 0, 10}}},
           {"'a' has a shard on rank 2", {{2, 0, 10}}},
           {"'a' has a shard on rank 0", {{0, 0, 5}, {0, 5, 5}}},
           {"'a' has a shard of 9 elements at 1", {{0, 1, 9}}},
           {"'a' has a shard of 11 elements", {{0, 0, 11}}},
           {"'a' has shards for 0 of its 10", {}},
       }) {
    const bucketing::Sharded policy{bucketing::BySize{},
                                    [&](ParamId, const Parameter&, int) { return bad.shards; }};
    check_breaks(testing::check_bucketing(policy, small_model), "shards cover", bad.words);
    check_refused(policy, bad.words);
  }
}

TEST_CASE("a suite's report is valid text, whatever a policy throws") {
  const Edited throws{[](Plan&, const PlanInput&) { throw std::runtime_error("caf\xe9!"); }};
  const std::string text = testing::check_bucketing(throws, small_model).text();
  CHECK(text.find("caf") != std::string::npos);
  CHECK(text.find('\xe9') == std::string::npos);
}

TEST_CASE("the bucketing suite finds what only some models or some ranks would show") {
  const Edited places_frozen{[](Plan& plan, const PlanInput& input) {
    const Parameter& first = input.parameters[0];
    if (first.frozen && first.count() > 0) plan.push_back({{0, 0, first.count()}});
  }};
  check_breaks(testing::check_bucketing(places_frozen, small_model), "exactly once", "frozen");

  const auto swap_ends = [](Plan& plan, const PlanInput& input) {
    if (input.order.size() == 3) std::swap(plan.front(), plan.back());
  };
  int calls = 0;
  const Edited stateful{[&](Plan& plan, const PlanInput& input) {
    if (++calls < 2) swap_ends(plan, input);
  }};
  const Edited by_address{[&](Plan& plan, const PlanInput& input) {
    if (input.parameters[0].data != nullptr) swap_ends(plan, input);
  }};
  for (const Edited& policy : {stateful, by_address}) {
    check_breaks(testing::check_bucketing(policy, small_model), "same on every rank", "depends");
  }

  const bucketing::Sharded in_turn{
      bucketing::BySize{}, [&](ParamId, const Parameter& parameter, int ranks) {
        return std::vector<Shard>{{++calls % ranks, 0, parameter.count()}};
      }};
  check_breaks(testing::check_bucketing(in_turn), "after a restart", "at 2 ranks");
}

TEST_CASE("the unused-parameter suite finds a policy that throws, remembers or looks around") {
  const auto report = [](std::function<Verdict(const Absence&)> judge) {
    return testing::check_unused(Judging{std::move(judge)});
  };
  const auto verdict = [](bool accept) { return accept ? Verdict::accept : Verdict::reject; };
  check_breaks(report([](const Absence&) { return static_cast<Verdict>(7); }), "gets a verdict",
               "not a Verdict");
  check_breaks(
      report([](const Absence& absence) { return std::array<Verdict, 9>{}.at(absence.id); }),
      "gets a verdict", "'layer2.bias' in step 0 after 0 steps unused, it threw");
  int calls = 0;
  check_breaks(report([&](const Absence&) { return verdict(++calls < 9); }), "the same", "depends");
  check_breaks(report([&](const Absence& it) { return verdict(it.parameter.data == nullptr); }),
               "the same", "depends");
  const auto home = std::this_thread::get_id();
  check_breaks(report([&](const Absence&) { return verdict(std::this_thread::get_id() == home); }),
               "the same", "depends");
}

struct PlainView {
  std::string label;
  float* values;
  int length = 4;
  float* sums = nullptr;
  DType type = DType::f32;

  [[nodiscard]] std::string name() const { return label; }
  [[nodiscard]] std::array<int, 1> shape() const { return {length}; }
  [[nodiscard]] DType dtype() const { return type; }
  [[nodiscard]] void* data() const { return values; }
  [[nodiscard]] void* gradient() const { return sums; }
};

struct ForgotConst : PlainView {
  bool frozen() { return label.empty(); }
};

struct CountsItsNames : PlainView {
  mutable int reads = 0;
  [[nodiscard]] std::string name() const { return std::to_string(++reads); }
};

TEST_CASE("the parameter-view suite passes good views, and names what is wrong with bad ones") {
  alignas(8) std::array<float, 16> memory{};
  float* const at = memory.data();
  const auto report = [](const std::vector<PlainView>& views) {
    return testing::check_parameter_views(views);
  };
  check_passes(report({{"a", at}, {"b", at + 4, 4, at + 8}, {"empty", at, 0}}));
  check_breaks(report({}), "accepts", "no view");
  check_breaks(report({{"a", at}, {"a", at + 4}}), "accepts", "'a' is listed twice");
  check_breaks(report({{"a", at, -1}}), "accepts", "[-1]");
  check_breaks(report({{"a", at, 1, nullptr, DType::i32}}), "accepts", "int32");
  check_breaks(report({{"a", at, 5}, {"b", at + 4}}), "overlap", "'a' and the values of 'b'");
  check_breaks(report({{"a", at + 1, 1, nullptr, DType::f64}}), "aligned", "fp64");
  memory[11] = 1;
  check_breaks(report({{"a", at, 4, at + 8}}), "zeroed", "'a'");
  check_breaks(testing::check_parameter_views(std::array{ForgotConst{{"a", at}}}), "can be read",
               "frozen is ignored");
  check_breaks(testing::check_parameter_views(std::array{CountsItsNames{{"a", at}}}), "each time",
               "'1' changed");
}

TEST_CASE("a report has a line for each rule") {
  const testing::Report report{{{"it adds"}, {"it ends", "it hung"}}};
  CHECK(report.text() == "ok      it adds\nFAILED  it ends: it hung\n");
}

}  // namespace
}  // namespace conformance
