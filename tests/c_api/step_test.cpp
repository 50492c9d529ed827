#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "c_api/calls.hpp"

namespace c_api {
namespace {

void add_to(void* data, std::size_t count, double value, bool overwrite = false) {
  for (float& one : std::span(static_cast<float*>(data), count)) {
    one = (overwrite ? 0 : one) + static_cast<float>(value);
  }
}

TEST_CASE("gradients come in by all three ways, and the report tells of it") {
  on_threads(2, [](gradsync_backend* backend, int rank) {
    const Model model{tensor("added"), tensor("lent"), tensor("placed"), tensor("idle")};
    for (const std::size_t id : {0U, 1U, 2U}) OK(gradsync_model_add_group(model.handle, &id, 1));
    std::size_t tokens = 9;
    OK(gradsync_model_add_metric(model.handle, "unset", GRADSYNC_MIN, nullptr));
    OK(gradsync_model_add_metric(model.handle, "tokens", GRADSYNC_SUM, &tokens));
    auto options = sized<gradsync_options>();
    options.buckets = GRADSYNC_BUCKETS_BY_GROUP;
    options.trace = 1;
    const Reducer reducer(backend, options, model);

    OK(gradsync_expect(reducer, 0, 1));
    OK(reducer.give(0, rank));
    int launched = 0;
    OK(gradsync_launched(reducer, 0, &launched));
    CHECK(launched == 1);
    int released = 0;
    const std::vector<float> late(width, 2);
    OK(gradsync_add_owned(
        reducer, 0, late.data(), width, GRADSYNC_F32, nullptr,
        [](void* count) { ++*static_cast<int*>(count); }, &released));
    CHECK(released == 1);

    auto slot = sized<gradsync_slot>();
    for (const int first : {1, 0}) {
      OK(gradsync_slot_open(reducer, 1, nullptr, &slot));
      CHECK(slot.overwrite == first);
      add_to(slot.data, slot.count, rank + 1, slot.overwrite != 0);
      OK(gradsync_slot_commit(reducer, &slot));
    }
    refused(gradsync_slot_commit(reducer, &slot), "'lent' has a slot that was committed");
    OK(gradsync_slot_open(reducer, 0, nullptr, &slot));
    CHECK(slot.late == 1);
    refused(gradsync_finish(reducer, nullptr), "'added'");
    OK(gradsync_slot_drop(reducer, &slot));

    auto place = sized<gradsync_view>();
    OK(gradsync_place(reducer, 2, nullptr, &place));
    add_to(place.data, place.count, 8 * rank);
    OK(gradsync_declare_final(reducer, 2, nullptr));
    OK(gradsync_set_metric(reducer, tokens, 10 + rank));
    OK(gradsync_finish(reducer, nullptr));

    CHECK(std::array{reducer.value(0), reducer.value(1), reducer.value(2)} ==
          std::array{2.5F, 3.0F, 4.0F});
    CHECK(reducer.gradient(3).data == nullptr);
    const gradsync_report report = reducer.report();
    CHECK(report.outcome == GRADSYNC_OUTCOME_REDUCED);
    CHECK(report.total_weight == 2);
    CHECK(report.bucket_count == 4);
    CHECK(report.bytes_sent == 5 * width * sizeof(float));  // four buckets and a repair
    CHECK((report.late_count == 1 && report.late[0] == 0));
    REQUIRE(report.unused_count == 1);
    CHECK(std::string(gradsync_parameter_name(reducer, report.unused[0])) == "idle");
    auto bucket = sized<gradsync_bucket_report>();
    OK(gradsync_get_bucket(reducer, 0, &bucket));
    CHECK(bucket.overlapped == 1);
    OK(gradsync_get_bucket(reducer, 3, &bucket));
    CHECK((bucket.overlapped == 0 && bucket.held_by == 3));
    refused(gradsync_get_bucket(reducer, 4, &bucket), "no bucket 4");
    double metric = 0;
    int given = 1;
    OK(gradsync_get_metric(reducer, 0, &metric, &given));
    CHECK((given == 0 && std::isnan(metric)));
    OK(gradsync_get_metric(reducer, tokens, &metric, &given));
    CHECK((given == 1 && metric == 21));
    const char* text = "";
    OK(gradsync_explain(reducer, &text));
    CHECK(std::strstr(text, "'idle'") != nullptr);
    OK(gradsync_trace_json(reducer, &text));
    CHECK(std::strstr(text, R"("name":"placed")") != nullptr);

    OK(gradsync_clear_one(reducer, 1, nullptr));
    CHECK(reducer.gradient(1).data == nullptr);
    OK(gradsync_assume_cleared(reducer, nullptr));
    CHECK(*static_cast<float*>(place.data) == 4);
    OK(gradsync_clear(reducer, nullptr));
    CHECK(*static_cast<float*>(place.data) == 0);
  });
}

TEST_CASE("each wire is chosen at run time, with each kind of shards") {
  // They tell the wires apart: bf16 keeps 8 bits, fp16 keeps 11, and int8 counts in 1/127 of a
  // block's largest.
  constexpr float fine = 1 + 0x1p-9F + 0x1p-20F;
  const std::array<double, 4> expected{fine, 1, 1 + 0x1p-9, 16 * 8.0 / 127};
  for (const int wire :
       {GRADSYNC_WIRE_PLAIN, GRADSYNC_WIRE_BF16, GRADSYNC_WIRE_FP16, GRADSYNC_WIRE_INT8}) {
    for (const int shards :
         {GRADSYNC_SHARDS_NONE, GRADSYNC_SHARDS_BALANCED, GRADSYNC_SHARDS_EVEN}) {
      on_threads(2, [&](gradsync_backend* backend, int rank) {
        auto options = sized<gradsync_options>();
        options.wire = wire;
        options.shards = shards;
        const Reducer reducer(backend, options);
        std::vector<float> gradient(width, fine);
        for (std::size_t i = 1; i < width; i += 2) gradient[i] = 8;
        OK(gradsync_add(reducer, 0, gradient.data(), width, GRADSYNC_F32, nullptr));
        OK(gradsync_finish(reducer, nullptr));
        std::size_t offset = 1;
        std::size_t count = 1;
        OK(gradsync_shard(reducer, 0, &offset, &count));
        CHECK(offset == (shards == GRADSYNC_SHARDS_EVEN ? 128 * rank : 0));
        CHECK(count == std::array{256, 256 * (1 - rank), 128}[shards]);
        const gradsync_view result = reducer.gradient(0);
        CHECK(result.count == count);
        if (count > 0)
          CHECK(*static_cast<float*>(result.data) == doctest::Approx(expected[wire]).epsilon(1e-7));
      });
    }
  }
}

TEST_CASE("layers of bf16 weights get fp32 main grads, in a block or in the caller's memory") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    const std::array<std::int64_t, 2> shape{2, 4};
    std::array<float, 8> own{};
    const Model model({});
    for (const bool in_block : {true, false}) {
      gradsync_parameter stacked = tensor(in_block ? "block" : "own", GRADSYNC_BF16);
      stacked.shape = shape.data();
      stacked.dimensions = 2;
      stacked.in_block = in_block ? 1 : 0;
      stacked.block_offset = in_block ? 3 : 0;
      stacked.gradient = in_block ? nullptr : own.data();
      OK(gradsync_model_add_layer(model.handle, &stacked, 1, nullptr));
      refused(gradsync_model_add_layer(model.handle, &stacked, 2, nullptr), "has no layer 2");
    }
    auto options = sized<gradsync_options>();
    options.main_grad = 1;
    options.block_elements = 20;
    const Reducer reducer(backend, options, model);
    auto block = sized<gradsync_view>();
    OK(gradsync_block(reducer, &block));
    CHECK((block.count == 20 && block.dtype == GRADSYNC_F32 && block.on_gpu == 0));
    OK(gradsync_finish(reducer, nullptr));
    CHECK(reducer.gradient(0).data == static_cast<float*>(block.data) + 7);
    CHECK(reducer.gradient(1).data == &own[4]);
  });
}

TEST_CASE("weights, the loss scale, the norm and clipping") {
  on_threads(2, [](gradsync_backend* backend, int rank) {
    auto options = sized<gradsync_options>();
    options.reduction = GRADSYNC_REDUCE_WEIGHTED_MEAN;
    options.unused = GRADSYNC_UNUSED_ZERO_FILL;
    const Reducer reducer(backend, options);
    OK(gradsync_set_weight(reducer, rank == 0 ? 1 : 3));
    OK(gradsync_set_loss_scale(reducer, 8));
    OK(reducer.give(0, 8 * 4 * rank));
    OK(gradsync_start_finish(reducer, nullptr));
    OK(gradsync_wait(reducer, nullptr));
    CHECK(reducer.value(0) == 3);
    CHECK(reducer.value(1) == 0);
    double norm = 0;
    OK(gradsync_norm(reducer, nullptr, &norm));
    CHECK(norm == 48);
    auto squared = sized<gradsync_view>();
    OK(gradsync_squared_norm(reducer, nullptr, &squared));
    CHECK(*static_cast<double*>(squared.data) == 48 * 48);
    OK(gradsync_clip(reducer, 12, nullptr));
    CHECK(reducer.value(0) == 0.75F);
  });
}

TEST_CASE("launches are manual or held back, and the plan follows arrivals and freezing") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    auto options = sized<gradsync_options>();
    options.buckets = GRADSYNC_BUCKETS_BY_ARRIVAL;
    options.bucket_bytes = width * sizeof(float);
    options.manual_launch = 1;
    const Reducer reducer(backend, options);
    const auto launched = [&](std::size_t id) {
      int has = -1;
      OK(gradsync_launched(reducer, id, &has));
      return has == 1;
    };
    OK(reducer.give(0, 1));
    OK(reducer.give(1, 1));
    OK(gradsync_finish(reducer, nullptr));
    CHECK(reducer.report().replanned == 1);

    OK(reducer.give(0, 1));
    OK(gradsync_set_accumulating(reducer, 1));
    OK(gradsync_launch_ready(reducer));
    CHECK_FALSE(launched(0));
    OK(gradsync_set_accumulating(reducer, 0));
    OK(gradsync_launch_ready(reducer));
    CHECK((launched(0) && !launched(1)));
    OK(gradsync_launch(reducer, 2));
    CHECK(launched(1));
    OK(gradsync_finish(reducer, nullptr));

    OK(gradsync_clear(reducer, nullptr));
    OK(gradsync_skip(reducer, 1));
    OK(gradsync_set_frozen(reducer, 1, 1));
    OK(gradsync_finish(reducer, nullptr));
    CHECK(launched(1));  // it has no bucket to wait for
  });
}

TEST_CASE("a rank abandons a step, and one that is out of data joins") {
  on_threads(2, [](gradsync_backend* backend, int rank) {
    const Reducer reducer(backend);
    auto slot = sized<gradsync_slot>();
    if (rank == 1) OK(gradsync_slot_open(reducer, 0, nullptr, &slot));
    OK(rank == 1 ? gradsync_abandon(reducer, nullptr) : gradsync_finish(reducer, nullptr));
    gradsync_report report = reducer.report();
    CHECK(report.outcome == GRADSYNC_OUTCOME_ABANDONED);
    CHECK((report.abandoned_count == 1 && report.abandoned_by[0] == 1));
    if (rank == 1) refused(gradsync_slot_commit(reducer, &slot), "abandoned");

    for (const int as_zeros : {0, 1}) {
      OK(gradsync_clear(reducer, nullptr));
      if (rank == 0) OK(reducer.give(0, 4));
      OK(rank == 0 ? gradsync_start_finish(reducer, nullptr)
                   : gradsync_start_joined(reducer, as_zeros, nullptr));
      OK(gradsync_wait(reducer, nullptr));
      CHECK(reducer.value(0) == (as_zeros == 1 ? 2 : 4));
    }
    OK(gradsync_start_joined(reducer, 0, nullptr));
    OK(gradsync_wait(reducer, nullptr));
    report = reducer.report();
    CHECK(report.outcome == GRADSYNC_OUTCOME_ALL_JOINED);
    CHECK((report.step == 3 && report.joined_count == 2 && report.last_rank_with_data == 0));
  });
}

TEST_CASE("a restored reducer goes on with the bits of an unbroken one") {
  on_threads(2, [](gradsync_backend* backend, int rank) {
    auto options = sized<gradsync_options>();
    options.wire = GRADSYNC_WIRE_INT8;
    const auto step = [&](const Reducer& reducer) {
      std::vector<float> values(width);
      for (std::size_t i = 0; i < width; ++i) values[i] = std::sin(static_cast<float>(i + rank));
      OK(gradsync_clear(reducer, nullptr));
      OK(gradsync_add(reducer, 0, values.data(), width, GRADSYNC_F32, nullptr));
      OK(gradsync_finish(reducer, nullptr));
      std::copy_n(static_cast<float*>(reducer.gradient(0).data), width, values.begin());
      return values;
    };
    const Reducer unbroken(backend, options);
    const std::vector<float> first = step(unbroken);
    const void* saved = nullptr;
    std::size_t bytes = 0;
    OK(gradsync_save_state(unbroken, nullptr, &saved, &bytes));
    const std::vector<float> second = step(unbroken);
    CHECK(second != first);

    const Reducer resumed(backend, options);
    refused(gradsync_restore_state(resumed, saved, bytes - 1, 0, nullptr), "");
    for (const int replicated_only : {0, 1}) {
      OK(gradsync_restore_state(resumed, saved, bytes, replicated_only, nullptr));
      CHECK(step(resumed) == (replicated_only == 1 ? first : second));
      CHECK(resumed.report().step == 1);
    }
  });
}

TEST_CASE("a reducer with no model serves the small collectives") {
  on_threads(3, [](gradsync_backend* backend, int rank) {
    gradsync_reducer* ranks = nullptr;
    OK(gradsync_reducer_create(backend, nullptr, nullptr, &ranks));
    for (const int how : {GRADSYNC_SUM, GRADSYNC_MEAN, GRADSYNC_MIN, GRADSYNC_MAX}) {
      double value = rank + 1;
      OK(gradsync_all_reduce(ranks, &value, 1, how));
      CHECK(value == std::array{6, 2, 1, 3}[how]);
    }
    int seed = 40 + rank;
    OK(gradsync_broadcast(ranks, &seed, sizeof seed, 2));
    CHECK(seed == 42);
    OK(gradsync_barrier(ranks));
    gradsync_reducer_destroy(ranks);
  });
}

}  // namespace
}  // namespace c_api
