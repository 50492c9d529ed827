// The ranks are threads with one GPU each. Under srun, with GRADSYNC_ID_FILE set to a new path that
// all ranks can see, each process is one rank instead.

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <utility>

#include "gradsync/adamw.cuh"
#include "gradsync/backend/nccl.cuh"
#include "job.hpp"

namespace {

using gradsync::backend::Nccl;

int count_gpus() {
  int gpus = 0;
  const cudaError_t status = cudaGetDeviceCount(&gpus);
  if (status != cudaSuccess || gpus == 0) {
    throw std::runtime_error(std::string("--backend nccl needs a GPU, and CUDA finds none (") +
                             cudaGetErrorString(status) + "). Use --backend threads or mpi.");
  }
  return gpus;
}

void use_gpu(int gpu) {
  const cudaError_t status = cudaSetDevice(gpu);
  if (status != cudaSuccess) {
    throw std::runtime_error("GPU " + std::to_string(gpu) + ": " + cudaGetErrorString(status));
  }
}

int slurm_number(const char* name, int least, int most) {
  const char* text = std::getenv(name);
  return train::parse_number(name, text == nullptr ? "" : text, least, most);
}

void as_process(const train::Settings& settings, int gpus, const std::string& id_file) {
  const int ranks = slurm_number("SLURM_NTASKS", 1, train::most_ranks);
  const int rank = slurm_number("SLURM_PROCID", 0, ranks - 1);
  use_gpu(slurm_number("SLURM_LOCALID", 0, ranks - 1) % gpus);
  int channels = 0;
  const auto connect = [&] {
    return Nccl(gradsync::bootstrap_by_file(rank, ranks, id_file + std::to_string(channels++)));
  };
  train::train_in_process(settings, connect, gradsync::cuda_adamw);
}

void as_threads(const train::Settings& settings, int gpus) {
  const int ranks = settings.ranks_or(gpus > 1 ? 2 : 1);
  if (ranks > gpus) {
    throw train::BadInput("NCCL needs one GPU for each rank, and this host has " +
                          std::to_string(gpus) + ". Lower --ranks.");
  }
  const auto connect = [](gradsync::backend::Threads threads) {
    use_gpu(threads.rank());
    return Nccl(std::move(threads));
  };
  train::train_on_threads(settings, ranks, connect, gradsync::cuda_adamw);
}

}  // namespace

int main(int argc, char** argv) {
  return train::run_program(argc, argv, "nccl", [](const train::Settings& settings) {
    const char* id_file = std::getenv("GRADSYNC_ID_FILE");
    if (id_file != nullptr) return as_process(settings, count_gpus(), id_file);
    as_threads(settings, count_gpus());
  });
}
