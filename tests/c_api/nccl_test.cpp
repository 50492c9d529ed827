#include <unistd.h>

#include <filesystem>
#include <thread>

#include "c_api/calls.hpp"
#include "support/gpu.hpp"

namespace c_api {
namespace {

/// Each of the three ways in on a stream of its own, and the optimizer on a fourth.
void step_on_streams(gradsync_backend* backend, int rank) {
  using gradsync::View;
  const std::array<gpu::Queue, 4> queues;
  const auto stream = [&](std::size_t i) -> void* { return queues.at(i).handle.get(); };
  const auto on_gpu = [](void* data) {
    return View(data, width, gradsync::DType::f32, gradsync::Memory::cuda);
  };
  gradsync_parameter in_block = tensor("c");
  in_block.in_block = 1;
  const Reducer reducer(backend, sized<gradsync_options>(), {tensor("a"), tensor("b"), in_block});

  auto* given = new gpu::Temporary(width, gradsync::DType::f32, rank, queues[0]);
  OK(gradsync_add_owned(
      reducer, 0, given->view.data, width, GRADSYNC_F32, stream(0),
      [](void* owner) { delete static_cast<gpu::Temporary*>(owner); }, given));
  auto slot = sized<gradsync_slot>();
  OK(gradsync_slot_open(reducer, 1, stream(1), &slot));
  gpu::fill(on_gpu(slot.data), rank + 1, queues[1]);
  OK(gradsync_slot_commit(reducer, &slot));
  auto block = sized<gradsync_view>();
  OK(gradsync_block(reducer, &block));
  CHECK(block.on_gpu == 1);
  gpu::fill(on_gpu(block.data), rank + 2, queues[2]);
  OK(gradsync_declare_final(reducer, 2, stream(2)));
  OK(gradsync_finish(reducer, stream(3)));
  for (std::size_t id = 0; id < 3; ++id) {
    CHECK(gpu::values_of(on_gpu(reducer.gradient(id).data), queues[3]) ==
          gpu::Values(width, static_cast<double>(id) + 0.5));
  }
  OK(gradsync_synchronize(reducer));
}

TEST_CASE("AdamW runs on simulated GPUs") {
  gpu::once([] {
    on_threads(2, [](gradsync_backend* host, int rank) {
      gpu::ok(cudaSetDevice(rank));
      auto on_host = sized<gradsync_nccl_options>();
      on_host.host = host;
      gradsync_backend* nccl = nullptr;
      OK(gradsync_backend_nccl(&on_host, &nccl));
      const gpu::Queue queue;
      const gpu::Tensor values(gpu::Values(width, 1), gradsync::DType::bf16);
      gradsync_parameter parameter = tensor("a", GRADSYNC_BF16);
      parameter.data = values.view.data;
      auto options = sized<gradsync_options>();
      options.shards = GRADSYNC_SHARDS_EVEN;
      const Reducer reducer(nccl, options, {parameter});
      gradsync_backend_destroy(nccl);
      void* stream = queue.handle.get();
      gradsync_optimizer* optimizer = nullptr;
      OK(gradsync_optimizer_adamw(reducer, nullptr, stream, &optimizer));
      OK(gradsync_add(reducer, 0, values.view.data, width, GRADSYNC_BF16, stream));
      OK(gradsync_finish(reducer, stream));
      const gradsync_update_options update{sizeof update, 0.25, 0, 0};
      OK(gradsync_optimizer_step(optimizer, &update, stream));
      CHECK(gpu::values_of(values.view, queue) == gpu::Values(width, 0.75));
      gradsync_optimizer_destroy(optimizer);
    });
  });
}

TEST_CASE("simulated NCCL takes its ranks from a host backend, a file or a communicator") {
  const std::string file =
      std::filesystem::temp_directory_path() / ("gradsync-c-id-" + std::to_string(getpid()));
  for (const int source : {0, 1, 2}) {
    gpu::on_each_schedule([&] {
      ncclUniqueId id;
      REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
      on_threads(2, [&](gradsync_backend* host, int rank) {
        gpu::ok(cudaSetDevice(rank));
        auto options = sized<gradsync_nccl_options>();
        gradsync_backend* nccl = nullptr;
        refused(gradsync_backend_nccl(&options, &nccl), "exactly one");
        ncclComm_t communicator = nullptr;
        if (source == 2) CHECK(ncclCommInitRank(&communicator, 2, id, rank) == ncclSuccess);
        options = {sizeof options, source == 0 ? host : nullptr,
                   communicator,   source == 1 ? file.c_str() : nullptr,
                   rank,           2,
                   nullptr,        1};
        OK(gradsync_backend_nccl(&options, &nccl));
        for (int reducers = 0; reducers < 2; ++reducers) step_on_streams(nccl, rank);
        CHECK(sim::counts(rank).registered > 0);
        gradsync_backend_destroy(nccl);
        if (source == 2) CHECK(ncclCommDestroy(communicator) == ncclSuccess);
      });
    });
  }
}

/// Runs steps until the job has had both ranks for two.
void join_on_gpu(gradsync_elastic_group* group, int rank) {
  gpu::ok(cudaSetDevice(rank));
  const gpu::Queue queue;
  void* stream = queue.handle.get();
  const gpu::Tensor values(gpu::Values(width, 3 + rank), gradsync::DType::f32);
  const gpu::Tensor moments(gpu::Values(width, 7 + rank), gradsync::DType::f32);
  gradsync_parameter parameter = tensor("a");
  parameter.data = values.view.data;
  const Model model{parameter};
  const gradsync_view state{sizeof state, moments.view.data, width, GRADSYNC_F32, 1};
  OK(gradsync_model_add_state(model.handle, "moments", &state));
  auto nccl = sized<gradsync_nccl_options>();
  auto options = sized<gradsync_elastic_options>();
  options.rank = rank;
  options.nccl = &nccl;
  gradsync_elastic* job = nullptr;
  OK(gradsync_elastic_create(group, model.handle, nullptr, &options, &job));
  gradsync_reducer* reducer = gradsync_elastic_reducer(job);

  const gpu::Tensor gradient(gpu::Values(width, 2 * rank), gradsync::DType::f32);
  for (int together = 0; job != nullptr && together < 2;) {
    std::uint64_t step = 0;
    int has_gradients = 0;
    OK(gradsync_elastic_begin_step(job, stream, &step));
    OK(gradsync_add(reducer, 0, gradient.view.data, width, GRADSYNC_F32, stream));
    OK(gradsync_elastic_finish(job, stream, &has_gradients));
    auto mean = sized<gradsync_view>();
    OK(gradsync_gradient(reducer, 0, &mean));
    CHECK(mean.on_gpu == 1);
    if (has_gradients == 0) break;
    together += gradsync_size(reducer) - 1;
    CHECK(gpu::values_of({mean.data, width, gradsync::DType::f32, gradsync::Memory::cuda}, queue) ==
          gpu::Values(width, gradsync_size(reducer) - 1));
    OK(gradsync_clear(reducer, stream));
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  CHECK(gpu::values_of(values.view, queue) == gpu::Values(width, 3));
  CHECK(gpu::values_of(moments.view, queue) == gpu::Values(width, 7));
  gradsync_elastic_destroy(job);
}

TEST_CASE("a rank joins a job on simulated GPUs, and gets its state in device memory") {
  gpu::once([] {
    const ElasticGroup group(1);
    on_threads(2, [&](gradsync_backend* /*unused*/, int rank) { join_on_gpu(group, rank); });
  });
}

}  // namespace
}  // namespace c_api
