#include <limits>

#include "support/heap.hpp"
#include "support/small_model.hpp"
#include "support/summing_wire.hpp"

namespace wire_state {
namespace {

using namespace support;

template <class W>
auto reducer_with(W wire, Threads end, std::vector<Parameter> model = letters(3),
                  bucketing::Any buckets = one_each) {
  return Reducer(std::move(model), std::move(end), {}, std::move(buckets),
                 precision::Any(precision::Native{std::move(wire)}));
}

/// A plain sum, with whatever a test wants it to declare or to do first.
struct Declaring {
  WireTraits declared{.name = "declaring", .shardable = true};
  std::string text{};
  std::size_t scratch = 0;
  StateShape state{};
  std::function<void(Exchange&)> first = [](Exchange&) {};

  [[nodiscard]] WireTraits traits() const { return declared; }
  [[nodiscard]] std::string settings() const { return text; }
  [[nodiscard]] std::size_t scratch_bytes(const BucketShape& /*shape*/) const { return scratch; }
  [[nodiscard]] StateShape state_shape(const Parameter& /*parameter*/) const { return state; }
  void reduce(Exchange& exchange) const {
    first(exchange);
    exchange.all_reduce(exchange.in_place(1), 1);
  }
};

TEST_CASE("a wire's state counts only used parameters of steps that are accepted and finite") {
  for (const bool replicated : {true, false}) {
    run_threads(2, [&](Threads end) {
      NormGroup group(end.duplicate());
      Reducer other(letters(1), end.duplicate());
      // Each parameter is split over two buckets.
      auto reducer = reducer_with(Summing{replicated}, std::move(end), letters(2, 100),
                                  bucketing::BySize{128, 128});
      const auto step = [&](double a, double b) {
        reducer.clear();
        if (a != 0) give(reducer, 0, a * 2 * reducer.rank());
        if (b != 0) give(reducer, 1, b * 2 * reducer.rank());
        reducer.finish();
      };
      step(1, 2);
      CHECK(value_of(reducer, 0) == 101);
      step(0, 2);
      step(1000, std::numeric_limits<double>::infinity());
      reducer.clear();
      give_all(reducer, 2000);
      reducer.rank() == 0 ? reducer.abandon() : reducer.finish();
      step(4000, 4000);
      give(other, 0, std::numeric_limits<double>::quiet_NaN());
      other.finish();
      group.share({&reducer, &other});
      step(4, 8);
      CHECK(value_of(reducer, 0) == 105);
      CHECK(value_of(reducer, 1) == 112);
    });
  }
}

TEST_CASE("a wire that runs on a parameter which no rank used does not change its state") {
  auto reducer = reducer_with(CountingOnHost{}, Threads(), letters(2), bucketing::BySize{});
  give(reducer, 0, 1);
  reducer.finish();
  reducer.clear();
  reducer.expect(1, 1);  // so that it is not late
  give_all(reducer, 1);
  reducer.finish();
  CHECK(value_of(reducer, 0) == 2);
  CHECK(value_of(reducer, 1) == 1);
}

TEST_CASE("a wire's state survives new plans and freezing, and begins when a parameter thaws") {
  run_threads(2, [](Threads end) {
    std::vector<Parameter> model = letters(3);
    model[2].frozen = true;
    auto reducer = reducer_with(Summing{}, std::move(end), model, bucketing::ByArrival{64, 64});
    const auto step = [&](const Ids& used) {
      reducer.clear();
      for (const ParamId id : used) reducer.expect(id, 1);  // so that nothing is late
      for (const ParamId id : used) give(reducer, id, static_cast<double>(id + 1));
      return reducer.finish().replanned;
    };
    CHECK(step({0, 1}));
    reducer.set_frozen(0, true);
    reducer.set_frozen(2, false);
    CHECK(step({1}));
    reducer.set_frozen(0, false);
    CHECK(step({1, 2}));
    CHECK(value_of(reducer, 2) == 103);
    (void)step({0, 1, 2});
    CHECK(value_of(reducer, 0) == 102);
    CHECK(value_of(reducer, 1) == 108);
    CHECK(value_of(reducer, 2) == 106);
  });
}

TEST_CASE("a residual that a step did not write stays, whatever a dropped step wrote before it") {
  Declaring wire{.declared = {.name = "sometimes", .error_feedback = true}, .scratch = 64};
  wire.first = [](Exchange& exchange) {
    if (exchange.step() != 0) return;
    const View ones = exchange.scratch(16, DType::f32);
    std::ranges::fill(ones.as<float>(), 1.0F);
    exchange.keep_residual(ones);
  };
  auto reducer = reducer_with(wire, Threads(), letters(1));
  give_all(reducer, std::numeric_limits<double>::infinity());
  reducer.finish();
  reducer.clear();
  plain_step(reducer);
  CHECK(reducer.residual(0).as<float>()[0] == 0);
}

TEST_CASE("a wire that asks for whole tensors gets each in the bucket of its last piece") {
  std::vector<Segment> seen;
  std::optional<double> loss_scale;
  Declaring wire{.declared = {.name = "whole", .shardable = true, .whole_tensors = true}};
  wire.first = [&](Exchange& exchange) {
    const BucketShape& shape = exchange.shape();
    seen.insert(seen.end(), shape.segments.begin(), shape.segments.end());
    CHECK(shape.parameters[0].shape == Shape{30, 10});
    loss_scale = exchange.loss_scale();
  };
  const std::vector<Parameter> model{{"matrix", {30, 10}}, {"a", {3}}, {"b", {5}}};
  const bucketing::BySize small{256, 256};
  CHECK(reducer_with(wire::Plain{}, Threads(), model, small).plan().size() == 6);
  auto reducer = reducer_with(wire, Threads(), model, small);
  CHECK(reducer.plan() == Plan{{{2, 0, 5}, {1, 0, 3}}, {{0, 0, 300}}});
  reducer.set_loss_scale(8);
  plain_step(reducer);
  REQUIRE(seen.size() == 3);
  CHECK(seen[1].piece == Piece{1, 0, 3});
  CHECK(seen[1].position == 8);
  CHECK(loss_scale == 8);
  reducer.set_weight(0);
  plain_step(reducer);
  CHECK(!loss_scale);
  expect_error<UsageError>([&] { reducer_with(wire, Threads(), model, bucketing::Sharded{}); },
                           {"shardable"});
}

TEST_CASE("ranks whose policies differ in settings, traits, scratch or state get a MismatchError") {
  struct Buckets : bucketing::BySize {
    int depth;
    [[nodiscard]] std::string settings() const { return "depth " + std::to_string(depth); }
  };
  struct Patient : unused::KeepAbsent {
    const char* limit;
    [[nodiscard]] const char* settings() const { return limit; }
  };
  run_threads(3, [](Threads end) {
    const bool odd = end.rank() == 2;
    const auto differs = [&](const Declaring& wire, std::initializer_list<std::string_view> words) {
      const auto error = expect_error<MismatchError>(
          [&] { reducer_with(odd ? wire : Declaring{}, end.duplicate()); }, words);
      CHECK(error.ranks() == Ranks{2});
    };
    differs({.text = "one in 8"}, {"'declaring', but", "(one in 8)"});
    differs({.declared = {.name = "declaring", .repairs = true}}, {"repairs"});
    differs({.scratch = 40}, {"0 bytes of scratch", "40 bytes"});
    differs({.state = {.count = 4}}, {"no state for 'a'", "4 fp32"});
    expect_error<MismatchError>(
        [&] {
          reducer_with(wire::Plain{}, end.duplicate(), letters(1),
                       bucketing::Sharded{Buckets{{}, odd ? 2 : 1}});
        },
        {"depth 1", "depth 2"});
    expect_error<MismatchError>(
        [&] {
          Reducer(letters(1), end.duplicate(), {}, one_each, precision::Native{},
                  Patient{{}, odd ? "long" : "short"});
        },
        {"unused", "(short)", "(long)"});
  });
}

TEST_CASE("wire state that cannot be had, or is used wrongly, is refused by name") {
  const auto with = [](const Declaring& wire) { return reducer_with(wire, Threads()); };
  expect_error<ResourceError>([&] { with({.state = {.count = ~std::size_t{0}}}); },
                              {"'a'", "limit"});
  const auto beyond = [](Exchange& exchange) { (void)exchange.state(3); };
  expect_error<UsageError>([&] { with({.first = beyond}).finish(); }, {"parameter 3", "only 3"});

  const auto in_repair = [](Exchange& exchange) { (void)exchange.next_state(2); };
  auto reducer = with({.declared = {.name = "repairing", .repairs = true}, .first = in_repair});
  reducer.launch(3);
  give_all(reducer, 1);
  expect_error<UsageError>([&] { reducer.finish(); }, {"state in a repair"});
}

TEST_CASE("a steady step of a wire with state makes no heap allocation") {
  auto reducer = reducer_with(Summing{}, Threads());
  const std::vector<float> gradient(16, 1);
  const auto steps = [&] {
    for (int step = 0; step < 3; ++step) {
      for (ParamId id = 3; id-- > 0;) reducer.add(id, gradient);
      reducer.finish();
      reducer.clear();
    }
    return heap_allocations();
  };
  const std::size_t before = steps();
  CHECK(steps() == before);
}

}  // namespace
}  // namespace wire_state
