// The code that docs/policies.md shows.

#include <doctest/doctest.h>

#include <cmath>
#include <gradsync/buffers.hpp>
#include <gradsync/checkpoint.hpp>
#include <gradsync/gradsync.hpp>
#include <gradsync/sparse.hpp>
#include <vector>

namespace manual {
namespace {

using namespace gradsync;

TEST_CASE("the manual's weighted, scaled and clipped step is right") {
  run_threads(2, [](backend::Threads ranks) {
    const std::vector<Parameter> parameters{{"w", {1}}};
    const double tokens = ranks.rank() == 0 ? 300 : 100;
    const std::vector<float> gradient{ranks.rank() == 0 ? 2048.0F : 6144.0F};
    float stepped = 0;

    Reducer reducer(parameters, std::move(ranks), {.reduction = Reduction::weighted_mean},
                    bucketing::ByArrival{}, precision::MainGrad<wire::Bf16>{}, unused::Forbid{});
    const auto optimizer_step = [&] { stepped = reducer.gradient(0).as<float>()[0]; };

    reducer.set_weight(tokens);
    reducer.set_loss_scale(1024);
    reducer.add(0, gradient);
    reducer.finish();
    reducer.clip(1.0);
    if (reducer.norm().finite) optimizer_step();

    CHECK(reducer.norm().value == doctest::Approx(3).epsilon(0.01));
    CHECK(stepped == doctest::Approx(1));
  });
}

TEST_CASE("the manual's sharded step updates every element on every rank") {
  run_threads(3, [](backend::Threads ranks) {
    std::vector<float> weight(10, 1);
    const std::vector<Parameter> parameters{parameter("weight", weight)};
    Reducer reducer(parameters, std::move(ranks), {},
                    bucketing::Sharded{bucketing::BySize{}, bucketing::even_shards});
    reducer.add(0, std::vector<float>(10, static_cast<float>(reducer.rank())));
    reducer.finish();
    const Shard mine = reducer.shard(0);
    const auto gradient = reducer.gradient(0).as<float>();
    for (std::size_t i = 0; i < mine.count; ++i) weight[mine.offset + i] -= 0.5F * gradient[i];
    reducer.all_gather_parameters();

    CHECK((weight == std::vector<float>(10, 0.5F)));
  });
}

TEST_CASE("the manual's joined rank follows a dense and a sparse reducer through a dropped step") {
  run_threads(2, [](backend::Threads ranks) {
    SparseReducer tables({{"embedding", {8, 1}}}, ranks.duplicate());
    Reducer dense({{"w", {1}}}, std::move(ranks));
    std::vector<float> seen;
    const auto update = [&] {
      seen.push_back(dense.gradient(0).as<float>()[0] + tables.gradient(0).values.as<float>()[0]);
      dense.clear();
      tables.clear();
    };
    if (dense.rank() == 0) {
      dense.abandon();
      tables.abandon();
      dense.add(0, std::vector{2.0F});
      tables.add(0, std::vector<std::int64_t>{3}, std::vector{5.0F});
      dense.finish();
      tables.finish();
      update();
    }

    for (;;) {
      dense.start_joined();
      const Outcome outcome = dense.wait().outcome;
      if (outcome == Outcome::all_joined) break;
      tables.finish_joined();
      if (outcome == Outcome::reduced) update();
    }
    CHECK(seen == std::vector{7.0F});
  });
}

TEST_CASE("the manual's resumed run sends what the first one had left over") {
  const auto make_reducer = [] {
    return Reducer({{"w", {2}}}, backend::Threads(), {}, bucketing::BySize{},
                   precision::Native<wire::Int8>{});
  };
  const std::vector gradient{127.0F, 0.4F};
  auto reducer = make_reducer();
  reducer.add(0, gradient);
  reducer.finish();

  const std::vector<std::byte> saved = save_state(reducer);  // one file for each rank
  auto resumed = make_reducer();
  restore_state(resumed, saved);

  resumed.add(0, gradient);
  CHECK(resumed.finish().step == 1);
  CHECK(reducer.gradient(0).as<float>()[1] == 0);
  CHECK(resumed.gradient(0).as<float>()[1] == 1);
}

TEST_CASE("the manual clips a dense and a sparse gradient by one norm") {
  NormGroup group{backend::Threads()};
  SparseReducer tables({{"embedding", {8, 1}}}, backend::Threads());
  Reducer dense({{"w", {1}}}, backend::Threads());
  dense.add(0, std::vector{3.0F});
  tables.add(0, std::vector<std::int64_t>{3}, std::vector{4.0F});

  dense.finish();
  tables.finish();
  group.share({&dense, &tables});  // a NormGroup
  dense.clip(1.0);
  tables.clip(1.0);

  CHECK(dense.gradient(0).as<float>()[0] == doctest::Approx(0.6));
  CHECK(tables.gradient(0).values.as<float>()[0] == doctest::Approx(0.8));
}

TEST_CASE("the manual's sparse step and buffer rules are right") {
  run_threads(2, [](backend::Threads ranks) {
    const std::vector<std::int64_t> token_ids{7, 40 + ranks.rank(), 7};
    const std::vector<float> one_row_each(token_ids.size() * 64, 1);

    SparseReducer tables({{"embedding", {50000, 64}}}, ranks.duplicate());
    tables.add(0, token_ids, one_row_each);
    tables.finish();
    const auto [rows, values] = tables.gradient(0);

    CHECK(std::ranges::equal(rows, std::vector{7, 40, 41}));
    CHECK(values.as<float>()[0] == 2);
    CHECK(values.as<float>()[64] == 0.5F);

    std::vector<float> running_mean(4);
    std::vector<std::int64_t> code_counts(8, 100);
    BufferSync buffers({{"running_mean", running_mean, BufferRule::mean},
                        {"code_counts", code_counts, BufferRule::sum_of_changes}},
                       ranks.duplicate());
    running_mean[0] = static_cast<float>(ranks.rank());  // as forward would
    code_counts[0] += 3;
    buffers.apply();  // after the reducer's finish

    CHECK(running_mean[0] == 0.5F);
    CHECK(code_counts[0] == 106);
  });
}

}  // namespace
}  // namespace manual
