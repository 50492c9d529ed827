// One process for each GPU, with no MPI. The ranks meet through a file that all of them can see:
//
//   srun --ntasks-per-node=8 gradsync_slurm "$HOME/nccl-id.$SLURM_JOB_ID"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "gradsync/backend/nccl.cuh"
#include "gradsync/reducer.hpp"
#include "gradsync/step_graph.cuh"

namespace {

int variable(const char* name) {
  const char* text = std::getenv(name);
  char* end = nullptr;
  const long value = text == nullptr ? -1 : std::strtol(text, &end, 10);
  if (value < 0 || value > gradsync::limits::ranks || end == text || *end != '\0') {
    throw std::runtime_error(std::string(name) + " is not a count. Start this program with srun.");
  }
  return static_cast<int>(value);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

bool run(const std::string& id_path) {
  using namespace gradsync;
  const int rank = variable("SLURM_PROCID");
  const int size = variable("SLURM_NTASKS");
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(variable("SLURM_LOCALID") % gpus));

  constexpr std::size_t count = 1024;
  cudaStream_t compute = nullptr;
  float* local = nullptr;
  check(cudaStreamCreateWithFlags(&compute, cudaStreamNonBlocking));
  check(cudaMalloc(&local, count * sizeof(float)));
  const auto backward = [&](float value) {  // stands for a model's kernels
    const std::vector<float> values(count, value);
    check(cudaMemcpyAsync(local, values.data(), count * sizeof(float), cudaMemcpyHostToDevice,
                          compute));
  };

  Reducer reducer({{"weight", {count}, DType::f32, Memory::cuda}},
                  backend::Nccl(bootstrap_by_file(rank, size, id_path)));
  const Stream stream(compute);
  const auto step = [&] {
    reducer.clear(stream);
    reducer.add(0, ConstView(local, count, Memory::cuda), stream);
    reducer.finish(stream);  // work queued on `stream` from here on sees the mean
  };
  const auto mean_is = [&](double expected) {
    float mean = 0;
    check(cudaMemcpyAsync(&mean, reducer.gradient(0).data, sizeof(mean), cudaMemcpyDeviceToHost,
                          compute));
    reducer.synchronize();
    check(cudaStreamSynchronize(compute));
    std::printf("rank %d of %d: the mean is %g\n", rank, size, mean);
    return std::abs(mean - expected) < 1e-5 * expected;
  };

  backward(static_cast<float>(rank + 1));
  step();
  bool right = mean_is((size + 1) / 2.0);
  {
    StepGraph graph(reducer, stream, step);
    backward(static_cast<float>(10 * (rank + 1)));
    graph.replay(stream);
    right = mean_is(10 * (size + 1) / 2.0) && right;
  }
  check(cudaFree(local));
  return right;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    (void)std::fputs("usage: srun gradsync_slurm NEW_FILE_IN_A_SHARED_FOLDER\n", stderr);
    return 2;
  }
  try {
    return run(argv[1]) ? 0 : 1;
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
