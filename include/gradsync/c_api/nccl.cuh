#pragma once

// The part of the C library that needs nvcc. Its one CUDA file defines `nccl_maker` and
// `gpu_adamw` with this.

#include <functional>
#include <string>

#include "gradsync/adamw.cuh"
#include "gradsync/backend/nccl.cuh"
#include "gradsync/c_api/backend_handle.hpp"

namespace gradsync::detail::c {

inline std::function<backend::Any()> cuda_nccl_maker(const gradsync_nccl_options& given) {
  NcclOptions options;
  options.register_buffers = given.register_buffers != 0;
  if (given.stream != nullptr) options.stream = Stream(given.stream);
  if (given.communicator != nullptr) {
    return [options, communicator = static_cast<ncclComm_t>(given.communicator)] {
      return backend::Any(backend::Nccl(communicator, options));
    };
  }
  // Later reducers get this GPU too, whichever is current then.
  gpu::check(cudaGetDevice(&options.device.emplace()), "cudaGetDevice");
  if (given.host != nullptr) {
    return [options, host = given.host->source] {
      return backend::Any(backend::Nccl(host->next(), options));
    };
  }
  return [options, rank = given.rank, size = given.size, path = std::string(given.id_file),
          made = 0]() mutable {
    const std::string file = made++ == 0 ? path : cat(path, ".", made);
    return backend::Any(backend::Nccl(bootstrap_by_file(rank, size, file), options));
  };
}

}  // namespace gradsync::detail::c
