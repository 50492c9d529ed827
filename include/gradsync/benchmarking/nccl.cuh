#pragma once

#include <nccl.h>

#include <cstddef>
#include <memory>
#include <string_view>

#include "gradsync/backend/nccl.cuh"
#include "gradsync/benchmarking/benchmark.hpp"

namespace gradsync {
namespace detail::bench {

/// This rank's GPU, with `ncclAllReduce` on a blocking communicator of its own as the baseline.
class NcclPlatform final : public Platform {
 public:
  explicit NcclPlatform(Group& group) : device_(choose_gpu(group)) {
    ncclUniqueId id{};
    if (group.rank() == 0) gpu::check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    group.broadcast({&id, sizeof(id), DType::u8}, 0);
    gpu::check(ncclCommInitRank(&communicator_, group.size(), id, group.rank()),
               "ncclCommInitRank");
  }
  ~NcclPlatform() override { (void)ncclCommAbort(communicator_); }

  [[nodiscard]] std::string_view baseline_name() const override { return "ncclAllReduce"; }
  Device& device() override { return device_; }
  void all_reduce(View view) override {
    gpu::check(ncclAllReduce(view.data, view.data, view.count, gpu::nccl_type(view.dtype), ncclSum,
                             communicator_, nullptr),
               "ncclAllReduce");
  }
  void synchronize() override { gpu::check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); }

 private:
  static int choose_gpu(Group& group) {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) != cudaSuccess) gpus = 0;
    refuse_if_any(group, gpus >= group.local_size()
                             ? ""
                             : cat("--backend nccl needs a GPU for each of this host's ",
                                   group.local_size(), " ranks, and CUDA finds ", gpus, "."));
    gpu::check(cudaSetDevice(group.local_rank()), "cudaSetDevice");
    return group.local_rank();
  }

  CudaDevice device_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace detail::bench

/// Adds the backend `nccl` in place of the default `shm`, with `ncclAllReduce` as its baseline. The
/// n-th rank of a host takes its n-th GPU. Link `gradsync::nccl` too.
inline void add_nccl(Benchmark& benchmark) {
  using namespace detail::bench;
  Menu<BackendChoice>& backends = Internals::choices(benchmark).backends;
  backends.offer("nccl",
                 {.connect = [](int, int) { return backend::Nccl(backend::Mpi()); },
                  .platform = [](Group& group) { return std::make_shared<NcclPlatform>(group); }});
  backends.set_first_default("nccl");
}

}  // namespace gradsync
