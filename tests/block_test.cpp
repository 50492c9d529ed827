#include <algorithm>
#include <random>

#include "support/counting.hpp"
#include "support/small_model.hpp"

using namespace support;

namespace {

/// Notes the views that it is asked to sum.
struct ViewSpy : Threads {
  ViewSpy(Threads end, std::vector<View>& views) : Threads(std::move(end)), seen(&views) {}
  void all_reduce(std::span<const View> views, double scale, Watch& watch) {
    seen->insert(seen->end(), views.begin(), views.end());
    Threads::all_reduce(views, scale, watch);
  }
  std::vector<View>* seen;
};

std::vector<Parameter> at_offsets(const std::vector<std::size_t>& offsets) {
  std::vector<Parameter> model = letters(offsets.size());
  for (ParamId id = 0; id < model.size(); ++id) model[id].block_offset = offsets[id];
  return model;
}

}  // namespace

TEST_CASE("a block in a random layout gets the mean, and its padding is left alone") {
  for (unsigned seed = 0; seed < 16; ++seed) {
    std::mt19937 random(seed);
    std::vector<Parameter> model = letters(7);
    Ids order{0, 1, 2, 3, 4, 5};  // 'g' stays outside
    std::shuffle(order.begin(), order.end(), random);
    std::size_t end = 0;
    for (const ParamId id : order) {
      model[id].shape = {static_cast<std::int64_t>(random() % 5 * 37)};
      model[id].block_offset = end + (random() % 2 * (random() % 9));
      end = *model[id].block_offset + model[id].count();
    }
    const bool sharded = seed % 4 == 1;
    run_threads(3, [&](Threads ranks) {
      const bucketing::ByArrival inner{seed % 3 == 0 ? 64U : 900U, 64};
      Reducer reducer(
          model, std::move(ranks), {.block_elements = end + 5},
          sharded ? bucketing::Any(bucketing::Sharded{inner, bucketing::even_shards})
                  : bucketing::Any(inner),
          precision::Any(precision::Native{seed % 4 == 2 ? wire::Any(wire::Bf16()) : wire::Any()}));
      const std::span<float> block = reducer.block().as<float>();
      REQUIRE(block.size() == end + 5);
      CHECK(std::ranges::count(block, 0.0F) == std::ssize(block));
      const auto padding = static_cast<float>(-1 - reducer.rank());
      std::ranges::fill(block, padding);
      reducer.clear();
      for (std::size_t step = 0; step < 4; ++step) {
        std::vector<float> expected(block.size(), padding);
        for (const ParamId id : order) {
          const Shard shard = reducer.shard(id);
          for (std::size_t i = 0; i < model[id].count(); ++i) {
            const std::size_t at = *model[id].block_offset + i;
            const auto mean = static_cast<float>((at + step) % 50);
            block[at] += mean + static_cast<float>(reducer.rank() - 1);
            expected[at] = i - shard.offset < shard.count ? mean : NAN;
          }
          reducer.declare_final(id);
        }
        if (step == 0) give(reducer, 6, 1);
        reducer.set_frozen(6, true);  // which moves the gradients that may move
        reducer.finish();
        CHECK(reducer.block().data == block.data());
        std::size_t wrong = 0;
        for (std::size_t i = 0; i < block.size(); ++i) {
          wrong += std::abs(block[i] - expected[i]) > 1e-5F ? 1 : 0;
        }
        CHECK(wrong == 0);
        reducer.clear();
      }
      CHECK(reducer.parameters()[6].frozen);
    });
  }
}

TEST_CASE("a block is summed where it is, and parameters that touch travel as one view") {
  run_threads(2, [](Threads end) {
    std::vector<View> seen;
    Reducer reducer(at_offsets({16, 40, 0}), ViewSpy(std::move(end), seen));
    reducer.finish();
    REQUIRE(seen.size() == 2);
    CHECK(seen[0].data == reducer.block().data);
    CHECK(seen[0].count == 32);
    CHECK(seen[1].data == reducer.block().slice(40, 0).data);
    CHECK(reducer.gradient(1).data == seen[1].data);
    CHECK(reducer.storage(1).get() == reducer.block().data);
  });
}

TEST_CASE("a block has the accumulation type, and a model without offsets has none") {
  const Reducer wide({{.name = "a", .shape = {3}, .dtype = DType::bf16, .block_offset = 2},
                      {.name = "b", .shape = {2}, .block_offset = 0}},
                     Threads(), {}, bucketing::BySize(), precision::MainGrad());
  CHECK(wide.block().as<float>().size() == 5);
  CHECK(Reducer(letters(2), Threads()).block().data == nullptr);
}

TEST_CASE("the layers of stacked tensors leave one by one") {
  run_threads(2, [](Threads end) {
    std::vector<float> values(48);
    const Parameter stacked{
        .name = "w", .shape = {3, 2, 8}, .data = values.data(), .block_offset = 4};
    Reducer reducer({layer_of(stacked, 0), layer_of(stacked, 1), layer_of(stacked, 2)},
                    std::move(end), {}, one_each);
    CHECK(reducer.parameters()[2].name == "w[2]");
    CHECK(reducer.parameters()[2].shape == Shape{2, 8});
    CHECK(reducer.parameters()[2].data == &values[32]);
    CHECK(reducer.parameters()[2].block_offset == 36);
    reducer.declare_final(2);
    CHECK(reducer.launched(2));
    CHECK_FALSE(reducer.launched(1));
    reducer.finish();
  });
  std::vector<float> own(8);
  const Parameter half{.name = "h", .shape = {2, 4}, .dtype = DType::f16, .gradient = own.data()};
  CHECK(layer_of(half, 1, DType::f32).gradient == &own[4]);
  expect_error<UsageError>([&] { layer_of(half, 1); }, {"'h'", "type of its elements"});
  expect_error<UsageError>([&] { layer_of(half, 2, DType::f32); }, {"'h' has no layer 2"});
  expect_error<UsageError>([&] { layer_of({"scalar", {}}, 0); }, {"missing"});
}

TEST_CASE("a layout that cannot work is refused by name") {
  const auto build = [](const std::vector<Parameter>& model, std::size_t elements = 0) {
    return [=] { const Reducer reducer(model, Threads(), {.block_elements = elements}); };
  };
  expect_error<UsageError>(build(at_offsets({15, 0})), {"'a' begins at element 15", "inside 'b'"});
  expect_error<UsageError>(build(at_offsets({0, 16}), 31), {"'b' ends at element 32"});
  expect_error<UsageError>(build(letters(1), 31), {"no parameter has a block offset"});
  expect_error<ResourceError>(build(at_offsets({~std::size_t{0} - 3})), {"'a'", "limit"});
  expect_error<ResourceError>(build(at_offsets({0}), ~std::size_t{0}), {"limit"});
  std::vector<Parameter> model = at_offsets({0, 16});
  model[1].dtype = DType::f64;
  expect_error<UsageError>(build(model), {"'b' is summed in fp64", "'a'"});
  std::vector<float> own(16);
  model[0].gradient = own.data();
  expect_error<UsageError>(build(model), {"'a' has both"});
}

TEST_CASE("ranks with different layouts, or one with no room for the block, all throw") {
  run_threads(2, [](Threads end) {
    const auto rank = static_cast<std::size_t>(end.rank());
    expect_error<MismatchError>([&] { Reducer(at_offsets({0, 16 + rank}), end.duplicate()); },
                                {"'b'", "block offset 16", "block offset 17"});
    expect_error<MismatchError>(
        [&] { Reducer(at_offsets({0}), end.duplicate(), {.block_elements = 20 + rank}); },
        {"block_elements 21"});
    Traffic traffic{.largest_allocation = rank == 1 ? 100U : 1U << 20U};
    expect_error<ResourceError>(
        [&] { Reducer(at_offsets({50}), Counting(end.duplicate(), traffic)); }, {"on rank 1"});
  });
}
