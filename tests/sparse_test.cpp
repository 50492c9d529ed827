#include <gradsync/norm_group.hpp>
#include <limits>
#include <numeric>

#include "support/counting.hpp"
#include "support/sparse_property.hpp"

namespace support {
namespace {

using Rows = std::vector<std::int64_t>;
using Floats = std::vector<float>;

Floats values_of(const SparseReducer& reducer) {
  const auto values = reducer.gradient(0).values.as<float>();
  return {values.begin(), values.end()};
}

TEST_CASE("random sparse rows at 1 to 6 ranks give the float64 result, with equal bits") {
  for (std::uint64_t seed = 0; seed < 24; ++seed) {
    run_threads(1 + static_cast<int>(seed / 4), [&](backend::Threads end) {
      SparseRun([&] { return end.duplicate(); }, seed, {Stream()}).run(12);
    });
  }
}

TEST_CASE("sparse bytes follow the rows touched, and ids go as a list or a bitmap") {
  run_threads(4, [](backend::Threads end) {
    Traffic traffic;
    SparseReducer reducer({{"table", {64000, 8}}}, Counting(std::move(end), traffic));
    const auto step = [&](std::size_t count) {
      Rows rows(count);
      std::iota(rows.begin(), rows.end(), static_cast<std::size_t>(reducer.rank()) * count / 2);
      reducer.clear();
      for (int repeat = 0; repeat < 3; ++repeat) reducer.add(0, rows, Floats(count * 8));
      traffic = {};
      return reducer.finish().bytes_sent;
    };
    // The dense reducer's record for 1 parameter and 4 ranks, and each rank's number of rows.
    constexpr std::size_t record = 120 + 32 + 24 + 16 + (4 * 8);
    (void)step(2000);  // from here on no step needs more memory
    // 25 different rows of 32 bytes, and 40 ids. Each rank sends three quarters of that, twice.
    CHECK(step(10) == (800 + 320) * 3 / 2);
    CHECK(traffic.data_bytes == 800);
    CHECK(traffic.control_bytes == record + 320);
    // 5,000 rows, whose 8,000 ids would be longer than the table's bitmap of 8,000 bytes.
    CHECK(step(2000) == (160000 + 8000) * 3 / 2);
    CHECK(traffic.control_bytes == record + 8000);
    CHECK(step(2100) == (168000 + 8000) * 3 / 2);
    CHECK(traffic.allocations == 0);
    CHECK(step(0) == 0);
    CHECK(traffic.collectives == 0);
    CHECK(reducer.has_gradient(0));
  });
}

TEST_CASE("ranks that are out of data join a sparse reducer, as excluded or as zeros") {
  for (const Joined as : {Joined::excluded, Joined::zeros}) {
    run_threads(3, [&](backend::Threads end) {
      SparseReducer reducer({{"table", {9, 1}}}, std::move(end));
      Floats seen;
      const auto on_step = [&](const StepReport& /*report*/) {
        seen.push_back(values_of(reducer).at(0));
        reducer.clear();
      };
      for (int step = 0; step < 2 - reducer.rank(); ++step) {
        reducer.add(0, Rows{4}, Floats{6.0F * static_cast<float>(reducer.rank() + 1)});
        const StepReport& report = reducer.finish();
        CHECK(report.joined == (step == 0 ? std::vector{2} : std::vector{1, 2}));
        on_step(report);
      }
      CHECK(reducer.join(on_step, as) == 0);
      CHECK(seen == (as == Joined::zeros ? Floats{6, 2} : Floats{9, 6}));
    });
  }
}

TEST_CASE("the sparse mean over the ranks that have a weight is rounded once") {
  run_threads(6, [](backend::Threads end) {
    SparseReducer reducer({{"table", {1, 1}, DType::f64}}, std::move(end));
    reducer.set_weight(reducer.rank() < 5 ? 1 : 0);
    reducer.add(0, Rows{0}, std::vector{1.0});
    reducer.finish();
    CHECK(reducer.gradient(0).values.as<double>()[0] == 1);
  });
}

TEST_CASE("a sparse main grad keeps the small terms that bf16 loses") {
  const auto sum_of = [](bool main_grad) {
    SparseReducer reducer({{"table", {3, 1}, DType::bf16}}, backend::Threads(),
                          {.main_grad = main_grad});
    reducer.add(0, Rows{1}, std::vector{BFloat16(1024.0F)});
    reducer.add(0, Rows{1}, std::vector{BFloat16(1.0F)});
    reducer.finish();
    const View sum = reducer.gradient(0).values;
    return main_grad ? sum.as<float>()[0] : static_cast<float>(sum.as<BFloat16>()[0]);
  };
  CHECK(sum_of(true) == 1025);
  CHECK(sum_of(false) == 1024);
}

TEST_CASE("dense and sparse gradients lose their loss scale, and are clipped by one norm") {
  run_threads(2, [](backend::Threads end) {
    NormGroup group(end.duplicate());
    SparseReducer tables({{"words", {9, 2}}, {"idle", {4, 1}}}, end.duplicate());
    Reducer dense({{"w", {1}}}, std::move(end));
    const auto step = [&](float last) {
      dense.clear();
      tables.clear();
      dense.add(0, Floats{12 * 1024});
      // Row 1 has the mean (3, 0), and row 7 (0, 4). Repeats are added before they are squared.
      tables.add(0, Rows{1, 1}, Floats{1024, 0, 2048, 0});
      if (dense.rank() == 1) tables.add(0, Rows{7}, Floats{0, last * 1024});
      dense.finish();
      tables.finish();
    };
    dense.set_loss_scale(1024);
    tables.set_loss_scale(1024);
    step(8);
    CHECK((values_of(tables) == Floats{3, 0, 0, 4}));
    CHECK(tables.norm().value == 5);
    group.share({&dense, &tables});
    CHECK(tables.norm().value == 13);
    CHECK(dense.norm().value == 13);
    dense.clip(6.5);
    tables.clip(6.5);
    CHECK((values_of(tables) == Floats{1.5, 0, 0, 2}));
    CHECK(dense.gradient(0).as<float>()[0] == 6);

    step(std::numeric_limits<float>::infinity());
    CHECK(dense.norm().finite);
    CHECK_MENTIONS(message_of<UsageError>([&] { group.share({&tables, &tables}); }), "twice");
    group.share({&dense, &tables});
    CHECK_FALSE(dense.norm().finite);

    tables.clear();
    dense.rank() == 0 ? tables.abandon() : tables.finish();
    CHECK_FALSE(tables.norm().finite);
    tables.finish();
    CHECK(tables.norm().value == 0);
  });
}

TEST_CASE("a sparse loss scale or norm that would give a wrong number is refused") {
  SparseReducer tables({{"words", {5, 1}}}, backend::Threads());
  const auto refusal = [](auto call) { return message_of<UsageError>(call); };
  CHECK_MENTIONS(refusal([&] { tables.set_loss_scale(0); }), "finite and positive");
  CHECK_MENTIONS(refusal([&] { tables.norm(); }), "after finish");
  tables.add(0, Rows{4}, Floats{2});
  tables.finish();
  tables.set_loss_scale(8);
  CHECK_MENTIONS(refusal([&] { tables.add(0, Rows{4}, Floats{8}); }), "with a loss scale");
  tables.set_loss_scale(1);
  tables.add(0, Rows{4}, Floats{1});
  CHECK_MENTIONS(refusal([&] { tables.set_loss_scale(8); }), "'words' still has");
  CHECK_MENTIONS(refusal([&] { tables.clip(1); }), "after finish");
  tables.finish();
  CHECK(tables.norm().value == 3);

  run_threads(2, [](backend::Threads end) {
    SparseReducer differing({{"words", {5, 1}}}, std::move(end));
    differing.set_loss_scale(1 + differing.rank());
    CHECK_MENTIONS(message_of<MismatchError>([&] { differing.finish(); }), "loss scale");
  });
}

TEST_CASE("a bad sparse contribution is refused by name, and loses nothing") {
  SparseReducer reducer({{"words", {5, 2}}}, backend::Threads(), {.reduction = Reduction::sum});
  reducer.add(0, Rows{4}, Floats{1, 2});
  const auto refusal = [&](ParamId id, const Rows& rows, ConstView values) {
    return message_of<UsageError>([&] { reducer.add(id, rows, values); });
  };
  const Floats two(2);
  CHECK_MENTIONS(refusal(0, {5}, two), "step 0 on rank 0: 'words' has 5 rows");
  CHECK_MENTIONS(refusal(0, {-1}, two), "for row -1");
  CHECK_MENTIONS(refusal(0, {1, 2}, two), "2 values for 2 rows");
  CHECK_MENTIONS(refusal(0, {1}, std::vector<double>(2)), "its gradient is fp64");
  CHECK_MENTIONS(refusal(0, {1}, {nullptr, 2, DType::f32}), "a null pointer");
  CHECK_MENTIONS(refusal(0, {1}, {two.data(), 2, Memory::cuda}), "CUDA memory");
  CHECK_MENTIONS(refusal(1, {1}, two), "only 1 tables");
  CHECK_MENTIONS(message_of<UsageError>([&] { reducer.set_weight(2); }), "weighted_mean");
  CHECK_MENTIONS(message_of<UsageError>([&] { reducer.set_weight(-1); }), "not negative");
  reducer.finish();
  CHECK_MENTIONS(refusal(0, {1}, two), "Call clear first");
  CHECK((values_of(reducer) == Floats{1, 2}));
}

TEST_CASE("ranks with different or impossible tables all get the same error") {
  run_threads(3, [](backend::Threads end) {
    const bool odd = end.rank() == 2;
    const auto build = [&](const Parameter& table, const SparseOptions& options) {
      return [&, table, options] { SparseReducer({table}, end.duplicate(), options); };
    };
    CHECK_MENTIONS(message_of<MismatchError>(build({"t", {odd ? 9 : 8, 2}}, {})),
                   "rank 2 has parameter 0 't' [9, 2]");
    CHECK_MENTIONS(message_of<MismatchError>(build({"t", {8}, DType::f16}, {.main_grad = odd})),
                   "summed in fp32");
    CHECK_MENTIONS(message_of<MismatchError>(
                       build({"t", {8}}, {.reduction = odd ? Reduction::sum : Reduction::mean})),
                   "rank 2 has the reduction sum");
    CHECK_MENTIONS(message_of<UsageError>(build({"t", odd ? Shape{} : Shape{1}}, {})),
                   "on rank 2: 't' is a scalar");
    CHECK_MENTIONS(message_of<UsageError>(build({"t", {8}, DType::i32}, {})), "'t' is int32");
  });
}

TEST_CASE("the rows of a rank with no weight do not travel, even if they are NaN") {
  run_threads(2, [](backend::Threads end) {
    SparseReducer reducer({{"t", {4}}}, std::move(end));
    if (reducer.rank() == 0) {
      reducer.add(0, Rows{1, 2}, Floats(2, std::numeric_limits<float>::quiet_NaN()));
      reducer.set_weight(0);
    } else {
      reducer.add(0, Rows{2}, Floats{6});
    }
    reducer.finish();
    CHECK((values_of(reducer) == Floats{6}));
  });
}

TEST_CASE("when one rank has no memory for the rows, all hear of it, and the step stays open") {
  run_threads(2, [](backend::Threads end) {
    Traffic traffic;
    SparseReducer reducer({{"t", {4}}}, Counting(std::move(end), traffic));
    reducer.add(0, Rows{3, 3}, Floats{1, static_cast<float>(reducer.rank())});
    if (reducer.rank() == 1) traffic.largest_allocation = 0;
    CHECK_MENTIONS(message_of<ResourceError>([&] { reducer.finish(); }), "on rank 1");
    traffic = {};
    CHECK(reducer.finish().step == 0);
    CHECK((values_of(reducer) == Floats{1.5}));
  });
}

TEST_CASE("a rank that leaves a sparse step is named, and the reducer stays failed") {
  run_threads(2, [](backend::Threads end) {
    SparseReducer reducer({{"t", {4}}}, std::move(end));
    reducer.add(0, Rows{0}, Floats{1});
    if (reducer.rank() == 1) return;
    const std::string message = message_of<PeerError>([&] { reducer.finish(); });
    CHECK_MENTIONS(message, "step 0, the sparse gradients");
    CHECK_MENTIONS(message, "rank 1");
    CHECK_MENTIONS(message, "destroyed in mid-step");
    CHECK(message_of<PeerError>([&] { reducer.clear(); }) == message);
  });
}

}  // namespace
}  // namespace support
