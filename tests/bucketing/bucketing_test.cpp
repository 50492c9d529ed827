#include <cmath>
#include <numeric>

#include "support/small_model.hpp"

using namespace support;

namespace {

std::vector<Ids> ids_of(const Plan& plan) {
  std::vector<Ids> result;
  for (const Bucket& bucket : plan) {
    result.emplace_back();
    for (const Piece& piece : bucket) result.back().push_back(piece.id);
  }
  return result;
}

}  // namespace

TEST_CASE("by size: a small first bucket, full ones, and then shrinking ones") {
  const Reducer reducer(letters(25), Threads(), {}, bucketing::BySize{512, 64});
  std::vector<std::size_t> lengths;
  for (const Bucket& bucket : reducer.plan()) lengths.push_back(bucket.size());
  CHECK(lengths == std::vector<std::size_t>{1, 8, 8, 4, 2, 1, 1});
  CHECK(reducer.plan()[0][0].id == 24);
}

TEST_CASE("by size: a tensor far above the cap is split, and dtypes do not share a bucket") {
  std::vector<Parameter> model = letters(4);
  model[1].shape = {600};
  model[2].dtype = DType::bf16;
  const Reducer reducer(model, Threads(), {}, bucketing::BySize{1024, 1024});
  CHECK(reducer.plan() == Plan{{{3, 0, 16}},
                               {{2, 0, 16}},
                               {{1, 0, 256}},
                               {{1, 256, 256}},
                               {{1, 512, 88}},
                               {{0, 0, 16}}});
}

TEST_CASE(
    "by size: on a GPU a bucket takes whole tensors until it reaches a cap of 1 MiB or more") {
  constexpr std::size_t mib = std::size_t{1} << 20U;
  const auto plan_on = [](Memory memory, const bucketing::Any& policy) {
    std::vector<Parameter> model;
    std::vector<DType> dtypes;
    Ids order;
    for (const std::int64_t quarters : {2, 3, 8, 1, 7, 2, 6, 80, 8, 2, 1}) {
      dtypes.push_back(model.size() == 3 ? DType::bf16 : DType::f32);
      order.push_back(model.size());
      model.push_back({"w", {quarters * 65536}, dtypes.back(), memory});
    }
    return policy.plan({model, dtypes, order});
  };
  const std::vector<Ids> expected{{0, 1}, {3}, {2, 4, 5}, {6, 7}, {8, 9, 10}};
  CHECK(ids_of(plan_on(Memory::cuda, bucketing::BySize{4 * mib, mib})) == expected);
  CHECK(ids_of(plan_on(Memory::cuda, bucketing::ByArrival{4 * mib, mib})) == expected);
  CHECK(plan_on(Memory::host, bucketing::BySize{4 * mib, mib}).size() > 2 * expected.size());
  const bucketing::BySize small{mib / 2, mib / 2};
  CHECK(plan_on(Memory::cuda, small) == plan_on(Memory::host, small));
}

TEST_CASE("by arrival: all ranks take rank 0's order, and again when it has drifted") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(4), std::move(end), {}, bucketing::ByArrival{64, 64});
    const auto step = [&](const Ids& order) {
      reducer.clear();
      for (const ParamId id : reducer.rank() == 0 ? order : Ids{3, 1, 2, 0})
        give(reducer, id, 1.0 + static_cast<double>(id));
      return reducer.finish().replanned;
    };
    CHECK(step({1, 3, 0, 2}));
    CHECK(ids_of(reducer.plan()) == std::vector<Ids>{{1}, {3}, {0}, {2}});
    const void* address = reducer.gradient(2).data;
    CHECK_FALSE(step({1, 3, 0, 2}));
    CHECK_FALSE(step({2, 0, 3, 1}));
    CHECK_FALSE(step({2, 0, 3, 1}));
    CHECK(step({2, 0, 3, 1}));
    CHECK(ids_of(reducer.plan()) == std::vector<Ids>{{2}, {0}, {3}, {1}});
    CHECK(reducer.gradient(2).data == address);
    CHECK(value_of(reducer, 2) == 3);
  });
}

TEST_CASE("groups: the caller's order, then the rest; a bad id is a typed error") {
  const Reducer reducer(letters(5), Threads(), {}, bucketing::Groups{{{0, 3}, {4}}});
  CHECK(ids_of(reducer.plan()) == std::vector<Ids>{{0, 3}, {4}, {2, 1}});
  expect_error<PlanError>([] { Reducer(letters(2), Threads(), {}, bucketing::Groups{{{0}, {0}}}); },
                          {"'a'", "twice"});
  expect_error<PlanError>([] { Reducer(letters(2), Threads(), {}, bucketing::Groups{{{2}}}); },
                          {"parameter 2"});
}

TEST_CASE("a frozen parameter has no memory, thaws when it is used, and freezes when all ask") {
  run_threads(2, [](Threads end) {
    std::vector<Parameter> model = letters(2);
    model[0].frozen = true;
    Reducer reducer(model, std::move(end));
    CHECK(reducer.storage(0) == nullptr);
    give(reducer, 1, 1);
    if (reducer.rank() == 1) give(reducer, 0, 8);
    CHECK(reducer.finish().replanned);
    CHECK(value_of(reducer, 0) == 4);

    const Owner held = reducer.storage(1);
    const View old = reducer.gradient(1);
    const std::weak_ptr<const void> thawed = reducer.storage(0);
    for (const bool all_ask : {false, true}) {
      reducer.clear();
      reducer.set_frozen(0, all_ask || reducer.rank() == 0);
      give(reducer, 1, 7);
      reducer.finish();
      CHECK(reducer.parameters()[0].frozen == all_ask);
      CHECK(value_of(reducer, 1) == 7);
    }
    CHECK(thawed.expired());
    CHECK(old.as<float>()[15] == 7);
  });
}

TEST_CASE("freezing moves no stable place, and thawing forgets what the memory held") {
  std::vector<float> own(16);
  std::vector<Parameter> model = letters(2);
  model[0].gradient = own.data();
  Reducer reducer(model, Threads());
  const View place = reducer.place(1);
  reducer.set_frozen(0, true);
  reducer.skip(0);
  reducer.finish();
  CHECK(reducer.parameters()[0].frozen);
  CHECK(reducer.gradient(1).data == place.data);
  reducer.clear();
  own[0] = 77;
  give(reducer, 0, 2);
  reducer.finish();
  CHECK(value_of(reducer, 0) == 2);
}

TEST_CASE("a rank that would rather have a stable place frozen still reduces what it writes") {
  run_threads(2, [](Threads end) {
    std::vector<float> own(16);
    std::vector<Parameter> model = letters(2);
    model[1].gradient = own.data();
    Reducer reducer(model, std::move(end), {}, one_each);
    reducer.set_frozen(1, reducer.rank() == 1);
    for (int step = 0; step < 2; ++step) {
      reducer.clear();
      give(reducer, 0, 1);
      CHECK_FALSE(reducer.launched(1));
      own.assign(16, reducer.rank() == 0 ? 2 : 4);
      reducer.finish();
      CHECK(value_of(reducer, 1) == 3);
    }
  });
}

TEST_CASE("sharded: a step with no weight has a norm that needs no other rank") {
  run_threads(2, [](Threads end) {
    Reducer reducer(letters(1), std::move(end), {}, bucketing::Sharded{});
    if (reducer.rank() == 0) {
      reducer.set_weight(0);
      reducer.finish();
      CHECK(reducer.norm().value == 0);
    }
    CHECK(reducer.join([](const StepReport&) {}) == 0);
  });
}

TEST_CASE("sharded: each rank gets its slice, keeps it across plans, and gathers the values") {
  run_threads(3, [](Threads end) {
    std::vector<std::vector<float>> values(3, std::vector<float>(10));
    Reducer reducer(
        {parameter("a", values[0]), parameter("b", values[1]), parameter("c", values[2])},
        std::move(end), {},
        bucketing::Sharded{bucketing::ByArrival{64, 64}, bucketing::even_shards});
    const auto rank = static_cast<std::size_t>(reducer.rank());
    const Shard mine{reducer.rank(), 4 * rank, rank == 2 ? 2U : 4U};
    CHECK(reducer.shard(1) == mine);
    std::vector<float> ramp(10);
    std::iota(ramp.begin(), ramp.end(), 0.0F);
    for (ParamId id = 0; id < 3; ++id) reducer.add(id, ramp);
    CHECK(reducer.finish().replanned);
    CHECK(reducer.shard(1) == mine);
    CHECK(reducer.norm().value == doctest::Approx(std::sqrt(3 * 285.0)));

    for (ParamId id = 0; id < 3; ++id) {
      const auto gradient = reducer.gradient(id).as<float>();
      REQUIRE(gradient.size() == mine.count);
      for (std::size_t i = 0; i < mine.count; ++i)
        values[id][mine.offset + i] = std::round(gradient[i]);
    }
    reducer.all_gather_parameters();
    for (const auto& gathered : values) CHECK(gathered == ramp);
  });
}

TEST_CASE("balanced shards do not multiply with the ranks, and spread over them") {
  const std::vector<Parameter> model = letters(24, 3000);
  std::vector<std::size_t> owned(4);
  for (ParamId id = 0; id < model.size(); ++id) {
    CHECK(bucketing::balanced_shards(id, model[id], 4096).size() == 3);
    for (const Shard& shard : bucketing::balanced_shards(id, model[id], 4)) {
      owned[static_cast<std::size_t>(shard.rank)] += shard.count;
    }
  }
  for (const std::size_t count : owned) CHECK(count == doctest::Approx(18'000).epsilon(0.1));
}
