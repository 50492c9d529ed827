// The simulator must catch what it claims to, or the tests on it prove nothing.

#include <cmath>

#include "gradsync/device/cuda/adamw.cuh"
#include "support/gpu.hpp"

namespace gpu {
namespace {

void check_fault(const std::string& words, const std::function<void()>& body) {
  for (const auto schedule : {sim::Schedule::lazy, sim::Schedule::eager, sim::Schedule::random}) {
    const auto faults = sim::run({schedule}, body);
    const std::string first = faults.empty() ? "no fault" : faults[0];
    CHECK_MESSAGE(first.find(words) != std::string::npos, words, ": ", first);
  }
}

// Calls `body(rank, communicator, data)` on each rank of a bare communicator.
void with_bare_nccl(int ranks, const std::function<void(int, ncclComm_t, float*)>& body) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  run_threads(ranks, [&](const backend::Threads& end) {
    ok(cudaSetDevice(end.rank()));
    ncclComm_t communicator = nullptr;
    ncclCommInitRank(&communicator, ranks, id, end.rank());
    const Tensor data(Values(64, 1), DType::f32);
    body(end.rank(), communicator, static_cast<float*>(data.view.data));
    finish();
    ncclCommDestroy(communicator);
  });
}

TEST_CASE("the simulator reports unordered accesses to the same bytes, on every schedule") {
  const auto write_then_read = [](std::size_t read_from) {
    CudaDevice device;
    const Queue writer;
    const Queue reader;
    const Tensor data(Values(64, 0), DType::f32);
    device.transfer(Transfer{data.view.slice(0, 9), {}}, writer);
    device.transfer(Transfer{data.view.slice(32, 9), data.view.slice(read_from, 9)}, reader);
  };
  check_fault("race", [&] { write_then_read(8); });
  on_each_schedule([&] { write_then_read(9); });
}

TEST_CASE("the simulator reports bad addresses, early frees and leaks, and poisons new memory") {
  check_fault("out of bounds", [] {
    const Tensor data(4, DType::f32);
    CudaDevice().transfer(Transfer{data.view.slice(1, 4), {}}, {});
  });
  check_fault("another device", [] {
    const Tensor data(4, DType::f32);
    CudaDevice(1).transfer(Transfer{data.view, {}}, {});
  });
  check_fault("leaked", [] {
    void* data = nullptr;
    ok(cudaMalloc(&data, 1));
  });
  for (const auto schedule : {sim::Schedule::lazy, sim::Schedule::eager}) {
    CHECK_FALSE(sim::run({schedule}, [] {
                  const Queue producer;
                  const Queue reader;
                  CudaDevice device;
                  const Tensor to(4, DType::f32);
                  const Temporary from(4, DType::f32, 1, producer);
                  device.order(producer, reader);
                  device.transfer(Transfer{to.view, from.view}, reader);
                }).empty());
  }
  once([] {
    for (const DType dtype : floating) CHECK(std::isnan(values_of(Tensor(1, dtype).view)[0]));
  });
}

TEST_CASE("the simulated NCCL reports ranks that disagree, wrong offsets and dependent groups") {
  const auto check_call = [](const std::string& words, auto call) {
    check_fault(words, [&] { with_bare_nccl(2, call); });
  };
  check_call("disagree", [](int rank, ncclComm_t comm, float* data) {
    ncclAllReduce(data, data, 4 + rank, ncclFloat32, ncclSum, comm, nullptr);
  });
  check_call("disagree", [](int rank, ncclComm_t comm, float* data) {
    ncclAllReduce(data, data, 4, rank == 0 ? ncclFloat16 : ncclBfloat16, ncclSum, comm, nullptr);
  });
  check_call("disagree", [](int rank, ncclComm_t comm, float* data) {
    for (int i = 0; i < 2; ++i) {
      if (i == rank) ncclAllReduce(data, data, 4, ncclFloat32, ncclSum, comm, nullptr);
      if (i != rank) ncclBroadcast(data, data, 4, ncclFloat32, 0, comm, nullptr);
    }
  });
  check_call("no matching", [](int rank, ncclComm_t comm, float* data) {
    if (rank == 0) ncclSend(data, 4, ncclFloat32, 1, comm, nullptr);
    if (rank == 1) ncclRecv(data, 5, ncclFloat32, 0, comm, nullptr);
  });
  check_call("wrong offset", [](int /*rank*/, ncclComm_t comm, float* data) {
    ncclReduceScatter(data, data, 4, ncclFloat32, ncclSum, comm, nullptr);
  });
  check_call("depends on another", [](int rank, ncclComm_t comm, float* data) {
    float* own = data + (4L * rank);
    ncclGroupStart();
    ncclReduceScatter(data, own, 4, ncclFloat32, ncclSum, comm, nullptr);
    ncclAllGather(own, data, 4, ncclFloat32, comm, nullptr);
    ncclGroupEnd();
  });
}

TEST_CASE("the simulated NCCL rounds after every hop") {
  once([] {
    with_bare_nccl(3, [](int rank, ncclComm_t comm, float* data) {
      // 256 + 1 rounds back to 256 in bf16, while 1 + 1 + 256 is exact.
      const View view(data, 3, DType::bf16, Memory::cuda);
      fill(view, rank == 0 ? 256 : 1);
      ncclAllReduce(data, data, 3, ncclBfloat16, ncclSum, comm, nullptr);
      CHECK((values_of(view) == Values{256, 258, 256}));
    });
  });
}

// Runs each kind of work once, and returns what device 0 has counted.
sim::Counts counts_of_mixed_work(bool sizes_only) {
  simulate({.sizes_only = sizes_only}, [] {
    CudaDevice device;
    const Tensor wide(Values(9000, 1), DType::f32);
    const Tensor narrow(Values(9000, 1), DType::bf16);
    const Tensor norm(1, DType::f64);
    auto* squared_norm = static_cast<double*>(norm.view.data);
    std::vector<Transfer> transfers{{wide.view.slice(1, 5000), narrow.view.slice(1, 5000), 0.5}};
    std::vector<View> views;
    for (std::size_t at = 6000; at < 8000; at += 10) {
      transfers.push_back({wide.view.slice(at, 3), narrow.view.slice(at, 3), 1, true});
      transfers.push_back(zeroing(wide.view.slice(at + 4, 2)));
      views.push_back(narrow.view.slice(at, 7));
    }
    device.transfer(transfers, {});
    device.sum_rows(narrow.view.slice(0, 101), narrow.view.slice(200, 303), 0.5, {});
    for (const double scale : {1.0, 2.0}) device.measure(views, scale, squared_norm, {});
    device.transfer({transfers.data(), 1}, {}, Gate{squared_norm});
    for (const View values : {View(), narrow.view.slice(0, 99)}) {
      const std::array state{wide.view.slice(100, 99), wide.view.slice(200, 99)};
      const ShardUpdate shard{
          0, 0, wide.view.slice(300, 99), wide.view.slice(0, 99), values, state, 0, squared_norm};
      detail::gpu::launch_adamw({&shard, 1}, std::array{AdamWOptions{}}, {{1}, squared_norm});
    }
    ok(cudaMemsetAsync(wide.view.data, 0, 11, nullptr));
    ok(cudaMemcpyAsync(wide.view.data, narrow.view.data, 13, cudaMemcpyDeviceToDevice, nullptr));
    (void)values_of(wide.view);
    with_bare_nccl(3, [](int rank, ncclComm_t comm, float* data) {
      ncclAllReduce(data, data, 6, ncclFloat32, ncclSum, comm, nullptr);
      ncclReduceScatter(data, data + 32, 5, ncclFloat32, ncclSum, comm, nullptr);
      ncclAllGather(data, data + 32, 7, ncclFloat32, comm, nullptr);
      for (const int root : {0, 1, 2}) {
        ncclBroadcast(data, data, 11, ncclFloat32, root, comm, nullptr);
        ncclReduce(data, data, 13, ncclFloat32, ncclSum, root, comm, nullptr);
      }
      ncclGroupStart();
      ncclSend(data, 17, ncclFloat32, (rank + 1) % 3, comm, nullptr);
      ncclRecv(data + 32, 17, ncclFloat32, (rank + 2) % 3, comm, nullptr);
      ncclGroupEnd();
    });
  });
  return sim::counts(0);
}

TEST_CASE("with sizes only, the simulator counts the bytes that running the work touches") {
  const sim::Counts run = counts_of_mixed_work(false);
  const sim::Counts described = counts_of_mixed_work(true);
  CHECK(run.bytes_read > 9000 * 4);
  CHECK(described.bytes_read == run.bytes_read);
  CHECK(described.bytes_written == run.bytes_written);
  CHECK(described.kernels == run.kernels);
  CHECK(described.bytes_sent == run.bytes_sent);
  CHECK(run.bytes_sent == 4 * (8 + (2 * 5) + (2 * 7) + (2 * 11) + (2 * 13) + 17));
}

TEST_CASE("with sizes only, any size fits, and races and kernels with no footprint are faults") {
  constexpr std::size_t count = std::size_t{1} << 36U;
  simulate({.sizes_only = true}, [] {
    CudaDevice device;
    const Tensor from(count, DType::bf16);
    const Tensor to(count, DType::f32);
    const sim::Counts before = sim::counts(0);
    device.transfer(Transfer{to.view, from.view}, {});
    finish();
    CHECK(sim::counts(0).bytes_read - before.bytes_read == 2 * count);
    CHECK(sim::counts(0).bytes_written - before.bytes_written == 4 * count);
  });
  const auto first_fault = [](const std::function<void()>& body) {
    const auto faults = sim::run({.sizes_only = true}, body);
    return faults.empty() ? "no fault" : faults[0];
  };
  CHECK(first_fault([] {
          CudaDevice device;
          const Tensor data(count, DType::f32);
          for (const Queue& queue : std::array<Queue, 2>()) {
            device.transfer(zeroing(data.view), queue);
          }
        }).starts_with("race"));
  CHECK(first_fault([] {
          void (*unknown)(int) = [](int /*argument*/) {};
          int argument = 0;
          void* arguments = &argument;
          ok(cudaLaunchKernel(unknown, dim3(1), dim3(1), &arguments, 0, nullptr));
        }).starts_with("a kernel has no footprint"));
}

}  // namespace
}  // namespace gpu
