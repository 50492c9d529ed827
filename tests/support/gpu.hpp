#pragma once

// For tests that run both on the simulated runtime, under g++, and on a GPU, under nvcc.

#include <doctest/doctest.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "gradsync/backend/nccl.cuh"
#include "gradsync/backend/threads.hpp"
#ifdef GRADSYNC_SIMULATED
#include "sim/sim.hpp"
#endif

namespace gpu {

using namespace gradsync;
using Values = std::vector<double>;
using Bytes = std::vector<std::uint8_t>;

inline constexpr std::array floating{DType::f32, DType::f64, DType::f16, DType::bf16};

inline void ok(cudaError_t status) { detail::gpu::check(status, "a test's CUDA call"); }

/// Converted by the vendor's code, so that references do not share gradsync's.
inline Bytes encode(const Values& values, DType dtype) {
  Bytes bytes(values.size() * size_of(dtype));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto put = [&](auto value) {
      std::memcpy(&bytes[i * sizeof(value)], &value, sizeof(value));
    };
    const auto single = static_cast<float>(values[i]);
    if (dtype == DType::f64) put(values[i]);
    if (dtype == DType::f32) put(single);
    if (dtype == DType::f16) put(__float2half(single));
    if (dtype == DType::bf16) put(__float2bfloat16(single));
  }
  return bytes;
}

inline Values decode(const Bytes& bytes, DType dtype) {
  Values values(bytes.size() / size_of(dtype));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto get = [&](auto value) {
      std::memcpy(static_cast<void*>(&value), &bytes[i * sizeof(value)], sizeof(value));
      return value;
    };
    if (dtype == DType::f64) values[i] = get(0.0);
    if (dtype == DType::f32) values[i] = get(0.0F);
    if (dtype == DType::f16) values[i] = __half2float(get(__half()));
    if (dtype == DType::bf16) values[i] = __bfloat162float(get(__nv_bfloat16()));
  }
  return values;
}

inline Values rounded(const Values& values, DType dtype) {
  return decode(encode(values, dtype), dtype);
}

/// Between -2 and 2, and exact in `dtype`.
inline Values random_values(std::size_t count, DType dtype, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Values values(count);
  for (double& value : values) value = (static_cast<double>(random() >> 11U) * 0x1p-51) - 2;
  return rounded(values, dtype);
}

inline void upload(View to, const Bytes& bytes, Stream stream = {}) {
  ok(cudaMemcpyAsync(to.data, bytes.data(), bytes.size(), cudaMemcpyHostToDevice,
                     stream.as<cudaStream_t>()));
}

inline void fill(View to, double value, Stream stream = {}) {
  upload(to, encode(Values(to.count, value), to.dtype), stream);
}

inline void finish(Stream stream = {}) { ok(cudaStreamSynchronize(stream.as<cudaStream_t>())); }

inline Bytes bytes_of(ConstView view, Stream stream = {}) {
  Bytes bytes(view.bytes());
  ok(cudaMemcpyAsync(bytes.data(), view.data, bytes.size(), cudaMemcpyDeviceToHost,
                     stream.as<cudaStream_t>()));
  finish(stream);
  return bytes;
}

inline Values values_of(ConstView view, Stream stream = {}) {
  return decode(bytes_of(view, stream), view.dtype);
}

/// Memory on the current device. What it is built from is there when the constructor returns.
struct Tensor {
  Tensor(std::size_t count, DType dtype) : view(nullptr, count, dtype, Memory::cuda) {
    ok(cudaMalloc(&view.data, std::max<std::size_t>(view.bytes(), 1)));
    memory = {view.data, [](void* data) { (void)cudaFree(data); }};
  }
  Tensor(const Values& values, DType dtype) : Tensor(values.size(), dtype) {
    upload(view, encode(values, dtype));
    finish();
  }

  View view;
  Buffer memory;
};

/// A stream on the current device.
struct Queue {
  Queue() {
    cudaStream_t made = nullptr;
    ok(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    handle.reset(made);
  }
  operator Stream() const { return Stream(handle.get()); }

  detail::gpu::Owned<cudaStream_t> handle;
};

/// A gradient as a caching allocator gives it: once its owner is dropped, `stream` may reuse it.
struct Temporary {
  Temporary(std::size_t count, DType dtype, double value, Stream stream)
      : view(nullptr, count, dtype, Memory::cuda) {
    ok(cudaMallocAsync(&view.data, view.bytes(), stream.as<cudaStream_t>()));
    owner = Buffer(view.data,
                   [stream](void* data) { (void)cudaFreeAsync(data, stream.as<cudaStream_t>()); });
    fill(view, value, stream);
  }

  View view;
  Owner owner;
};

#ifdef GRADSYNC_SIMULATED
inline void simulate(const sim::Config& config, const std::function<void()>& body) {
  INFO("schedule ", static_cast<int>(config.schedule), ", seed ", config.seed);
  for (const std::string& fault : sim::run(config, body)) FAIL_CHECK(fault);
}

/// For tests whose result cannot depend on the schedule.
inline void once(const std::function<void()>& body) {
  static std::uint64_t seed = 0;
  ++seed;
  simulate({static_cast<sim::Schedule>(seed % 3), seed, seed % 2 == 0}, body);
}

inline void on_each_schedule(const std::function<void()>& body) {
  simulate({sim::Schedule::lazy}, body);
  simulate({sim::Schedule::eager}, body);
  simulate({sim::Schedule::random, 7, /*in_progress=*/true}, body);
}
#else
inline void once(const std::function<void()>& body) {
  body();
  CHECK(cudaDeviceSynchronize() == cudaSuccess);
}
inline void on_each_schedule(const std::function<void()>& body) { once(body); }
#endif

/// One rank of a test, whose device is current.
struct Rank {
  int rank;
  int size;
  /// Collective: a new private channel.
  std::function<backend::Nccl(NcclOptions)> connect;

  [[nodiscard]] backend::Nccl backend(NcclOptions options = {}) const {
    return connect(std::move(options));
  }
};

inline int device_count() {
  int count = 0;
  ok(cudaGetDeviceCount(&count));
  return count;
}

/// Runs `body` on a thread for each of `wanted` GPUs, or of as many as there are. Under
/// tests/gpu/launch.sh the process is one rank instead, of as many as were started.
inline void on_ranks(int wanted, const std::function<void(const Rank&)>& body) {
  if (const char* id_file = std::getenv("GRADSYNC_ID_FILE")) {
    static int channels = 0;
    const int rank = std::stoi(std::getenv("SLURM_PROCID"));
    const int size = std::stoi(std::getenv("SLURM_NTASKS"));
    ok(cudaSetDevice(rank % device_count()));
    body({rank, size, [&](NcclOptions options) {
            const std::string path = id_file + ("." + std::to_string(++channels));
            return backend::Nccl(bootstrap_by_file(rank, size, path), std::move(options));
          }});
    return;
  }
  run_threads(std::min(wanted, device_count()), [&](backend::Threads end) {
    ok(cudaSetDevice(end.rank()));
    body({end.rank(), end.size(),
          [&](NcclOptions options) { return backend::Nccl(end.duplicate(), std::move(options)); }});
  });
}

/// The `ErrorType` that `call` must throw.
template <class ErrorType>
std::optional<ErrorType> thrown_by(const std::function<void()>& call) {
  try {
    call();
  } catch (const ErrorType& error) {
    return error;
  }
  FAIL_CHECK("nothing was thrown");
  return {};
}

template <class ErrorType>
void check_throws(const std::string& words, const std::function<void()>& call) {
  if (const auto error = thrown_by<ErrorType>(call)) {
    const std::string message = error->what();
    CHECK_MESSAGE(message.find(words) != std::string::npos, message);
  }
}

}  // namespace gpu
