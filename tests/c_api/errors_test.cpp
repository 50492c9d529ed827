#include <array>
#include <cstdint>
#include <cstring>
#include <latch>

#include "c_api/calls.hpp"

namespace c_api {
namespace {

TEST_CASE("an error has its status, step, ranks and parameters, on each thread apart") {
  on_threads(2, [](gradsync_backend* backend, int rank) {
    CHECK(gradsync_last_error()->status == GRADSYNC_OK);
    auto options = sized<gradsync_options>();
    options.unused = GRADSYNC_UNUSED_FORBID;
    const Reducer reducer(backend, options);
    OK(gradsync_abandon(reducer, nullptr));
    OK(reducer.give(0, 1));
    if (rank == 0) OK(reducer.give(1, 1));
    fails(gradsync_finish(reducer, nullptr), GRADSYNC_ERROR_UNUSED_PARAMETER, "'b'");
    const gradsync_error& error = *gradsync_last_error();
    CHECK(error.step == 1);
    CHECK(blamed() == std::vector{1});
    CHECK((error.parameter_count == 1 && std::string(error.parameters[0]) == "b"));
    CHECK(reducer.report().outcome == GRADSYNC_OUTCOME_REJECTED);

    OK(gradsync_set_tag(reducer, static_cast<std::uint64_t>(rank)));
    fails(gradsync_finish(reducer, nullptr), GRADSYNC_ERROR_MISMATCH, "tag");
    fails(gradsync_barrier(reducer), GRADSYNC_ERROR_MISMATCH, "tag");
  });
}

TEST_CASE("drift, a bad plan and a limit have their statuses") {
  on_threads(2, [](gradsync_backend* backend, int rank) {
    std::vector<float> values(width, static_cast<float>(rank));
    gradsync_parameter parameter = tensor("w");
    parameter.data = values.data();
    const Model model{parameter};
    auto options = sized<gradsync_options>();
    options.check_replicas_every = 1;
    const Reducer reducer(backend, options, model);
    fails(gradsync_finish(reducer, nullptr), GRADSYNC_ERROR_DRIFT, "'w'");
    OK(gradsync_broadcast_parameters(reducer, 1, nullptr));
    OK(gradsync_check_replicas(reducer, nullptr));
    CHECK(values[0] == 1);

    const std::size_t missing = 7;
    OK(gradsync_model_add_group(model.handle, &missing, 1));
    gradsync_reducer* other = reducer;
    refused(gradsync_reducer_create(backend, model.handle, &options, &other), "has groups");
    CHECK(other == nullptr);
    options.buckets = GRADSYNC_BUCKETS_BY_GROUP;
    fails(gradsync_reducer_create(backend, model.handle, &options, &other), GRADSYNC_ERROR_PLAN,
          "7");
    parameter.dimensions = 65;
    fails(gradsync_model_add(model.handle, &parameter, nullptr), GRADSYNC_ERROR_RESOURCE, "'w'");
  });
}

TEST_CASE("a wait ends at the deadline or when it is interrupted, and warnings reach the log") {
  for (const bool interrupt : {false, true}) {
    std::latch failed(1);
    on_threads(2, [&](gradsync_backend* backend, int rank) {
      struct Seen {
        std::string log;
        bool stop = false;
      } seen;
      auto options = sized<gradsync_options>();
      options.deadline_seconds = rank == 0 && !interrupt ? 1 : 100;
      options.warn_unused_after = 1;
      options.context = &seen;
      options.log = [](void* to, const char* line) { static_cast<Seen*>(to)->log += line; };
      options.interrupted = [](void* from) { return static_cast<Seen*>(from)->stop ? 1 : 0; };
      const Reducer reducer(backend, options);
      OK(gradsync_finish(reducer, nullptr));
      if (rank == 1) return failed.wait();
      CHECK(seen.log.find("'a'") != std::string::npos);
      seen.stop = interrupt;
      fails(gradsync_barrier(reducer), interrupt ? GRADSYNC_ERROR_ABORTED : GRADSYNC_ERROR_TIMEOUT,
            "barrier");
      if (!interrupt) CHECK(blamed() == std::vector{1});
      failed.count_down();
    });
  }
}

TEST_CASE("bad arguments are refused by name, and change nothing") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    const Model model;
    const auto add = [&](auto change) {
      gradsync_parameter parameter = tensor("x");
      change(parameter);
      return gradsync_model_add(model.handle, &parameter, nullptr);
    };
    refused(add([](gradsync_parameter& x) { x.name = nullptr; }), "'name' is NULL");
    refused(add([](gradsync_parameter& x) { x.shape = nullptr; }), "'x' has dimensions");
    refused(add([](gradsync_parameter& x) { x.dimensions = 0; }), "'x' has a shape");
    refused(add([](gradsync_parameter& x) { x.dtype = 256; }), "dtype 256");
    refused(add([](gradsync_parameter& x) { x.block_offset = 4; }), "in_block is 0");
    refused(gradsync_model_add(model.handle, nullptr, nullptr), "gradsync_parameter is NULL");
    refused(gradsync_model_add_metric(model.handle, "m", 4, nullptr), "'combine' is 4");
    refused(gradsync_model_add_group(model.handle, nullptr, 1), "'ids' is NULL");

    gradsync_reducer* none = nullptr;
    for (const auto field :
         {&gradsync_options::buckets, &gradsync_options::shards, &gradsync_options::wire,
          &gradsync_options::unused, &gradsync_options::reduction}) {
      auto options = sized<gradsync_options>();
      options.*field = 256;
      refused(gradsync_reducer_create(backend, model.handle, &options, &none), "is 256");
    }
    refused(gradsync_reducer_create(nullptr, nullptr, nullptr, &none), "'backend' is NULL");
    refused(gradsync_reducer_create(backend, nullptr, nullptr, nullptr), "'reducer' is NULL");
    refused(gradsync_finish(nullptr, nullptr), "'reducer' is NULL");
    CHECK(gradsync_rank(nullptr) == -1);
    gradsync_backend* mpi = nullptr;
    const bool with_mpi = (gradsync_features() & GRADSYNC_WITH_MPI) != 0;
    refused(gradsync_backend_mpi(nullptr, &mpi), with_mpi ? "gradsync_mpi_start" : "without MPI");

    const Reducer reducer(backend, sized<gradsync_options>(), model);
    CHECK(gradsync_parameter_name(reducer, 2) == nullptr);
    refused(reducer.give(2, 1), "only 2 parameters");
    refused(gradsync_add(reducer, 0, nullptr, width, GRADSYNC_F32, nullptr), "'a'");
    refused(gradsync_add(reducer, 0, &width, 1, GRADSYNC_F32, nullptr), "'a' has 256 elements");
    bool released = false;
    refused(gradsync_add_owned(
                reducer, 0, &width, width, -1, nullptr,
                [](void* flag) { *static_cast<bool*>(flag) = true; }, &released),
            "'dtype' is -1");
    CHECK(released);
    auto slot = sized<gradsync_slot>();
    refused(gradsync_slot_commit(reducer, &slot), "not filled in");
    refused(gradsync_slot_open(reducer, 9, nullptr, &slot), "only 2 parameters");
    refused(gradsync_all_reduce(reducer, nullptr, 1, GRADSYNC_SUM), "'values' is NULL");
    const char* text = nullptr;
    refused(gradsync_trace_json(reducer, &text), "no trace");
    OK(reducer.give(0, 1));
    OK(gradsync_finish(reducer, nullptr));
    CHECK(reducer.value(0) == 1);
  });
}

TEST_CASE("a handle of another kind is refused, as a language without types may pass one") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    const Model model;
    const Reducer reducer(backend);
    auto* no_reducer = reinterpret_cast<gradsync_reducer*>(backend);
    auto* no_backend = reinterpret_cast<gradsync_backend*>(model.handle);
    auto* no_model = reinterpret_cast<gradsync_model*>(reducer.handle);
    gradsync_reducer* none = nullptr;
    refused(gradsync_finish(no_reducer, nullptr), "'reducer' is not a gradsync_reducer");
    refused(gradsync_reducer_create(no_backend, nullptr, nullptr, &none), "not a gradsync_backend");
    refused(gradsync_reducer_create(backend, no_model, nullptr, &none), "not a gradsync_model");
    auto nccl = sized<gradsync_nccl_options>();
    nccl.host = no_backend;
    gradsync_backend* on_gpu = nullptr;
    refused(gradsync_backend_nccl(&nccl, &on_gpu), "'host' is not a gradsync_backend");
    CHECK(gradsync_rank(no_reducer) == -1);
    CHECK(gradsync_backend_size(no_backend) == -1);
    gradsync_reducer_destroy(no_reducer);
    gradsync_backend_destroy(no_backend);
    gradsync_model_destroy(no_model);
    gradsync_backend_destroy(backend);  // it is only borrowed
    CHECK(mean_of_ranks(backend) == 0);
  });
}

TEST_CASE("a length of -1, a misaligned gradient and a block that does not exist are refused") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    const Reducer reducer(backend);
    std::array<double, width> values{};
    refused(gradsync_all_reduce(reducer, values.data(), SIZE_MAX, GRADSYNC_SUM), "'values' has");
    refused(gradsync_broadcast(reducer, values.data(), SIZE_MAX, 0), "'data' has");
    refused(gradsync_restore_state(reducer, values.data(), SIZE_MAX, 0, nullptr), "'saved' has");
    const char* odd = reinterpret_cast<const char*>(values.data()) + 1;
    refused(gradsync_add(reducer, 0, odd, width, GRADSYNC_F32, nullptr), "not aligned");
    auto block = sized<gradsync_view>();
    refused(gradsync_block(reducer, &block), "Set in_block");
  });
}

TEST_CASE("gradient memory may touch the values, but not overlap them") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    std::vector<float> memory(3 * width);
    for (const std::int64_t at : {0, 1, 256, 511, 512}) {
      gradsync_parameter a = tensor("a");
      gradsync_parameter b = tensor("b");
      a.data = memory.data() + width;
      b.gradient = memory.data() + at;
      const Model model{a, b};
      gradsync_reducer* reducer = nullptr;
      const auto status = gradsync_reducer_create(backend, model.handle, nullptr, &reducer);
      if (at == 0 || at == 2 * width) {
        OK(status);
      } else {
        refused(status, "'b' has gradient memory that overlaps the values of 'a'");
      }
      gradsync_reducer_destroy(reducer);
    }
  });
}

TEST_CASE("a slot goes back only to its own reducer") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    const Reducer first(backend);
    const Reducer second(backend);
    auto mine = sized<gradsync_slot>();
    auto other = sized<gradsync_slot>();
    OK(gradsync_slot_open(first, 0, nullptr, &mine));
    OK(gradsync_slot_open(second, 0, nullptr, &other));
    refused(gradsync_slot_commit(second, &mine), "another reducer");
    OK(gradsync_slot_drop(first, &mine));
    OK(gradsync_slot_drop(second, &other));
  });
}

TEST_CASE("there is no report until a step has ended") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    auto options = sized<gradsync_options>();
    options.unused = GRADSYNC_UNUSED_FORBID;
    const Reducer reducer(backend, options);
    auto report = sized<gradsync_report>();
    const char* text = nullptr;
    double value = 0;
    refused(gradsync_wait(reducer, nullptr), "no start_finish");
    refused(gradsync_get_report(reducer, &report), "no step has ended");
    refused(gradsync_explain(reducer, &text), "no step has ended");
    refused(gradsync_get_metric(reducer, 0, &value, nullptr), "no step has ended");
    fails(gradsync_finish(reducer, nullptr), GRADSYNC_ERROR_UNUSED_PARAMETER);
    CHECK(reducer.report().outcome == GRADSYNC_OUTCOME_REJECTED);
  });
}

TEST_CASE("a struct of a later release works until it sets a new field") {
  on_threads(1, [](gradsync_backend* backend, int /*rank*/) {
    struct {
      gradsync_options known{};
      std::int64_t later = 0;
    } options;
    gradsync_reducer* none = nullptr;
    refused(gradsync_reducer_create(backend, nullptr, &options.known, &none),
            "sizeof(gradsync_options)");
    options.known.struct_size = sizeof options;
    const Reducer reducer(backend, options.known);
    options.later = 1;
    refused(gradsync_reducer_create(backend, nullptr, &options.known, &none), "too old");

    struct {
      gradsync_report known{};
      std::array<std::int64_t, 2> later{7, 7};
    } report;
    report.known.struct_size = sizeof(gradsync_report) + 8;
    OK(gradsync_finish(reducer, nullptr));
    OK(gradsync_get_report(reducer, &report.known));
    CHECK(report.later == std::array<std::int64_t, 2>{0, 7});
    CHECK(report.known.struct_size == sizeof(gradsync_report) + 8);

    gradsync_slot slot{};
    refused(gradsync_slot_open(reducer, 0, nullptr, &slot), "struct_size of 0");
    OK(gradsync_finish(reducer, nullptr));  // so no slot was opened
  });
}

// Programs are compiled with these offsets. A new field goes after the last of its struct.
static_assert(sizeof(void*) != 8 ||
              (offsetof(gradsync_error, parameter_count) == 56 &&
               offsetof(gradsync_process_options, grace_seconds) == 8 &&
               offsetof(gradsync_gloo_options, network_interface) == 24 &&
               offsetof(gradsync_mpi_options, native_all_reduce) == 24 &&
               offsetof(gradsync_nccl_options, register_buffers) == 48 &&
               offsetof(gradsync_callbacks, destroy) == 80 &&
               offsetof(gradsync_parameter, block_offset) == 64 &&
               offsetof(gradsync_options, context) == 120 &&
               offsetof(gradsync_view, on_gpu) == 28 && offsetof(gradsync_slot, ticket) == 48 &&
               offsetof(gradsync_report, last_rank_with_data) == 136 &&
               offsetof(gradsync_bucket_report, held_by) == 32));

}  // namespace
}  // namespace c_api
