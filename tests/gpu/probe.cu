// The first facts about a GPU host: one kernel runs, and NCCL adds over the ranks of launch.sh.
// It includes little of gradsync, so that it builds in seconds.

#include <nccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>

#include "gradsync/device/cuda/launch.cuh"

namespace {

using gradsync::detail::gpu::check;

struct FillBody {
  static constexpr unsigned threads = 256;
  float* values;
  float value;

  __device__ void operator()(unsigned /*block*/, unsigned thread) const {
    __stwb(values + thread, value);
  }
};

void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess) return;
  throw std::runtime_error(std::string(call) + " failed: " + ncclGetErrorString(status));
}

std::string variable(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr) throw std::runtime_error("Start this program with tests/gpu/launch.sh.");
  return text;
}

ncclUniqueId shared_id(int rank, const std::string& path) {
  ncclUniqueId id{};
  if (rank == 0) {
    check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    std::ofstream(path + ".new", std::ios::binary).write(id.internal, sizeof(id.internal));
    std::filesystem::rename(path + ".new", path);
  }
  while (!std::filesystem::exists(path)) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  std::ifstream(path, std::ios::binary).read(id.internal, sizeof(id.internal));
  return id;
}

void require_all(const float* values, int wanted, cudaStream_t stream, const char* what) {
  std::array<float, FillBody::threads> got{};
  check(cudaMemcpyAsync(got.data(), values, sizeof(got), cudaMemcpyDeviceToHost, stream), what);
  check(cudaStreamSynchronize(stream), what);
  if (!std::ranges::all_of(got, [&](float each) { return each == static_cast<float>(wanted); })) {
    throw std::runtime_error(std::string(what) + " gave a wrong value.");
  }
  std::printf("%s is right\n", what);
  (void)std::fflush(stdout);
}

void run() {
  const int rank = std::stoi(variable("SLURM_PROCID"));
  const int size = std::stoi(variable("SLURM_NTASKS"));
  int gpus = 0;
  int nccl = 0;
  check(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
  check(cudaSetDevice(rank % gpus), "cudaSetDevice");
  check(ncclGetVersion(&nccl), "ncclGetVersion");
  std::printf("rank %d of %d: CUDA %d, NCCL %d with the header of %d\n", rank, size, CUDART_VERSION,
              nccl, NCCL_VERSION_CODE);

  cudaStream_t stream = nullptr;
  FillBody fill{nullptr, static_cast<float>(rank + 1)};
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  check(cudaMalloc(&fill.values, FillBody::threads * sizeof(float)), "cudaMalloc");
  gradsync::detail::gpu::launch(fill, 1, gradsync::Stream(stream));
  require_all(fill.values, rank + 1, stream, "the kernel");

  ncclComm_t communicator = nullptr;
  check(ncclCommInitRank(&communicator, size, shared_id(rank, variable("GRADSYNC_ID_FILE")), rank),
        "ncclCommInitRank");
  check(ncclAllReduce(fill.values, fill.values, FillBody::threads, ncclFloat, ncclSum, communicator,
                      stream),
        "ncclAllReduce");
  require_all(fill.values, size * (size + 1) / 2, stream, "the sum");

  check(ncclCommDestroy(communicator), "ncclCommDestroy");
  check(cudaFree(fill.values), "cudaFree");
  check(cudaStreamDestroy(stream), "cudaStreamDestroy");
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
