// What survives a change of membership, and what a newcomer gets or is refused for.

#include <cstring>
#include <gradsync/precision/int8_wire.hpp>

#include "../../examples/policies/power_sgd.hpp"
#include "elastic/checks.hpp"
#include "support/summing_wire.hpp"

namespace elastic_test {
namespace {

/// Rank 0, whose state the others started from, and then the last rank.
void check_returns_with(const Script& script, Expectation expected = {}) {
  const auto of = [&](int victim) {
    return [&, victim] {
      check_return(death_and_return(elastic_threads(3), victim, script), victim, expected);
    };
  };
  side_by_side({of(0), of(2)});
}

TEST_CASE("a rank that comes back gets the weights, the state, the saved bytes and the step") {
  check_returns_with({});
}

TEST_CASE("a job counts from rank 0's first_step, also after a death and on a newcomer") {
  Lives lives(elastic_threads(2));
  for (int rank = 0; rank < 3; ++rank) {
    lives.start(rank, {.settled = reaches({1, 2}),
                       .is_newcomer = rank == 2,
                       .edit = [rank](auto& /*parameters*/, ElasticOptions& elastic,
                                      auto& /*options*/) { elastic.first_step = 100 + rank; },
                       .mid_step = rank == 0 ? dies_at(101) : Hook()});
  }
  CHECK(fault_in(lives.await_all(), {.first_step = 100}) == "");
  check_survived(lives.await(1), 1);
  CHECK(lives.await(2).ending() == "");
}

TEST_CASE("a wire's replicated state survives a death, and reaches a newcomer") {
  check_returns_with({.build = on_wire(support::Summing{})}, {.sums_steps = true});
}

TEST_CASE("wires with residuals go on after a death and a return") {
  check_returns_with({.build = on_wire(PowerSgd(1))}, {1e-3});
  check_returns_with({.build = on_wire(wire::Int8())}, {0.05});
}

TEST_CASE("the loss scale and freezing stay in force, also on a newcomer") {
  check_returns_with({.loss_scale = 8,
                      .before_step =
                          [](Elastic& job, std::uint64_t step) {
                            if (step > 0) return;
                            job.reducer().set_loss_scale(8);
                            job.reducer().set_frozen(trained, true);
                          },
                      .after_counted_step =
                          [](Elastic& job, std::uint64_t step) {
                            if (step > 0) CHECK(job.reducer().report().unused.empty());
                          }});
}

TEST_CASE("a parameter that was frozen at first, and is trained now, stays trained") {
  check_returns_with({.edit = [](std::vector<Parameter>& parameters, auto& /*elastic*/,
                                 auto& /*options*/) { parameters[0].frozen = true; },
                      .before_step =
                          [](Elastic& job, std::uint64_t step) {
                            if (step > 0) CHECK(job.reducer().plan().size() == tensors);
                          }});
}

TEST_CASE("nothing of a dropped step stays in the caller's gradient memory or in the block") {
  check_returns_with({.memory = GradientMemory::callers});
  check_returns_with({.memory = GradientMemory::block});
}

TEST_CASE("state and saved bytes that need several messages arrive whole") {
  constexpr std::size_t size = (std::size_t{16} << 20U) + 5;
  std::array<std::string, 3> memory{std::string(size, 'a'), {}, std::string(size, '?')};
  memory[0].replace(size - 8, 8, "the tail");
  memory[1] = memory[0];
  std::string loaded;
  Lives lives(elastic_threads(2));
  for (int rank = 0; rank < 3; ++rank) {
    const auto edit = [&, &own = memory.at(rank)](auto& /*parameters*/, ElasticOptions& elastic,
                                                  auto& /*options*/) {
      elastic.state.push_back({"large", {own.data(), size, DType::u8}});
      elastic.save = [&] {
        std::vector<std::byte> bytes(size);
        std::memcpy(bytes.data(), own.data(), size);
        return bytes;
      };
      elastic.load = [&](std::span<const std::byte> bytes) {
        loaded.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
      };
    };
    lives.start(rank, {.settled = reaches({0, 1, 2}), .is_newcomer = rank == 2, .edit = edit});
  }
  for (const History& life : lives.await_all()) check_survived(life, 0);
  CHECK((memory[2] == memory[0] && loaded == memory[0] && memory[0].ends_with("athe tail")));
}

/// A job of two ranks refuses this newcomer, loses no step, and then admits a good one.
template <class ErrorType>
std::function<void()> refuses(const Script& odd, const char* words) {
  return [=] {
    Script script{.settled = reaches({0, 1, 3})};
    Lives lives(elastic_threads(2));
    for (const int rank : {0, 1}) lives.start(rank, script);
    lives.start(2, odd);
    check_ending<ErrorType>(lives.await(2), words);
    script.is_newcomer = true;
    lives.start(3, script);
    CHECK(fault_in(lives.await_all()) == "");
    for (const std::size_t rank : {0, 1, 3}) check_survived(lives.await(rank), 0);
  };
}

TEST_CASE("a newcomer with another model or other options is refused by name, at no cost") {
  using Model = std::vector<Parameter>;
  const auto model = [](void (*change)(Model&)) {
    return Script{.edit = [=](Model& one, ElasticOptions&, Options&) { change(one); }};
  };
  const auto elastic = [](void (*change)(ElasticOptions&)) {
    return Script{.edit = [=](Model&, ElasticOptions& one, Options&) { change(one); }};
  };
  side_by_side({
      refuses<MismatchError>(model([](Model& one) { one[1].shape = {4, 16}; }), "'w1'"),
      refuses<MismatchError>(model([](Model& one) { one[1].dtype = DType::bf16; }), "'w1'"),
      refuses<MismatchError>(model([](Model& one) { one[0].name = "other"; }), "'other'"),
      refuses<MismatchError>(model([](Model& one) { one.pop_back(); }), "'w2'"),
      refuses<MismatchError>(elastic([](ElasticOptions& one) { one.state.clear(); }), "'moments'"),
      refuses<MismatchError>(elastic([](ElasticOptions& one) { one.min_ranks = 2; }), "min_ranks"),
      refuses<MismatchError>(elastic([](ElasticOptions& one) { one.save = {}, one.load = {}; }),
                             "save function"),
      refuses<MismatchError>({.build = on_wire(support::Summing{})}, "summing"),
      refuses<MismatchError>(
          {.edit = [](Model&, ElasticOptions&, Options& one) { one.reduction = Reduction::sum; }},
          "reduction"),
      refuses<Killed>(elastic([](ElasticOptions& one) { one.load = [](auto) { throw Killed(); }; }),
                      "killed"),
  });
}

TEST_CASE("ranks that start a job with different state or min_ranks are all refused") {
  const Script odd_state{.edit = [](auto& /*parameters*/, ElasticOptions& elastic,
                                    auto& /*options*/) { elastic.state[0].name = "velocity"; }};
  for (const auto& [odd, words] :
       {std::pair{odd_state, "'velocity'"}, {{.min_ranks = 2}, "min_ranks"}}) {
    Lives lives(elastic_threads(3));
    for (int rank = 0; rank < 3; ++rank) lives.start(rank, rank == 1 ? odd : Script());
    for (const History& life : lives.await_all()) check_ending<MismatchError>(life, words);
  }
}

}  // namespace
}  // namespace elastic_test
