#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <gradsync/core/wire.hpp>
#include <string>

namespace stochastic {

inline constexpr unsigned threads = 256;

struct Rounding {
  const unsigned* from;  ///< The bits of fp32 values.
  unsigned short* to;    ///< The bits of bf16 values.
  std::size_t count;
  unsigned long long first_key;  ///< Each element of each rank has a key of its own.
  const unsigned long long* draws;
  unsigned long long* next_draws;
};

// Plain loads and stores would do on a GPU. The simulated runtime needs __ldca and __stwb.
static __global__ void round_at_random(Rounding job) {
  const std::size_t i = (std::size_t{blockIdx.x} * threads) + threadIdx.x;
  if (i >= job.count) return;
  const unsigned long long draws = __ldca(job.draws);
  if (i == 0) __stwb(job.next_draws, draws + 1);

  unsigned long long noise = (job.first_key + i) ^ (draws * 0x9e3779b97f4a7c15U);
  for (int round = 0; round < 3; ++round) noise = (noise ^ (noise >> 32U)) * 0xd1342543de82ef95U;
  const unsigned bits = __ldca(job.from + i);
  const bool nan = (bits & 0x7fffffffU) > 0x7f800000U;
  __stwb(job.to + i, static_cast<unsigned short>(nan ? 0x7fc0U : (bits + (noise >> 48U)) >> 16U));
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw gradsync::BackendError(std::string("StochasticBf16: ") + cudaGetErrorString(status));
}

}  // namespace stochastic

/// Wire with a CUDA kernel of its own: each rank rounds to bf16 up or down at random, so that what
/// it sends is right on average. The state counts the draws. It is on the GPU, so each replay of a
/// CUDA graph draws anew, and a resumed run draws as an unbroken one would.
class StochasticBf16 {
 public:
  /// Build it while the rank's GPU is current.
  StochasticBf16() {
    stochastic::check(cudaGetDevice(&gpu_));
    // CUDA loads a kernel at its first launch, and may then wait for a collective that is running.
    cudaFuncAttributes attributes{};
    stochastic::check(cudaFuncGetAttributes(
        &attributes, reinterpret_cast<const void*>(&stochastic::round_at_random)));
  }

  static constexpr gradsync::WireTraits traits() { return {.name = "stochastic bf16"}; }

  static gradsync::StateShape state_shape(const gradsync::Parameter& /*parameter*/) {
    return {.count = 1, .dtype = gradsync::DType::i64, .replicated = true};
  }

  static std::size_t scratch_bytes(const gradsync::BucketShape& shape) { return 6 * shape.count; }

  void reduce(gradsync::Exchange& exchange) const {
    if (exchange.device().memory() != gradsync::Memory::cuda) {
      throw gradsync::UsageError("StochasticBf16 needs a backend on a GPU.");
    }
    const gradsync::BucketShape& shape = exchange.shape();
    const gradsync::View wide = exchange.scratch(shape.count, gradsync::DType::f32);
    const gradsync::View narrow = exchange.scratch(shape.count, gradsync::DType::bf16);
    exchange.gather(wide, exchange.local_scale() * exchange.common_scale());

    for (std::size_t s = 0; s < shape.segments.size(); ++s) {
      const auto& [piece, position, owner] = shape.segments[s];
      const bool last = s + 1 == shape.segments.size();
      const std::size_t end = last ? shape.count : shape.segments[s + 1].position;  // with padding
      const std::size_t series = (piece.id * shape.ranks()) + exchange.rank();
      launch({static_cast<const unsigned*>(wide.data) + position,
              static_cast<unsigned short*>(narrow.data) + position, end - position,
              (series << 36U) + piece.offset,
              static_cast<const unsigned long long*>(exchange.state(piece.id).data),
              static_cast<unsigned long long*>(exchange.next_state(piece.id).data)},
             exchange.stream());
    }
    exchange.all_reduce({&narrow, 1}, 1);
    exchange.scatter(narrow);
  }

 private:
  // `reduce` runs on the thread that launches the bucket, where another GPU may be current.
  void launch(stochastic::Rounding job, gradsync::Stream stream) const {
    using stochastic::threads;
    int before = 0;
    stochastic::check(cudaGetDevice(&before));
    stochastic::check(cudaSetDevice(gpu_));
    void* argument = &job;
    const dim3 blocks(static_cast<unsigned>((job.count + threads - 1) / threads));
    const cudaError_t status = cudaLaunchKernel(&stochastic::round_at_random, blocks, dim3(threads),
                                                &argument, 0, stream.as<cudaStream_t>());
    stochastic::check(cudaSetDevice(before));
    stochastic::check(status);
  }

  int gpu_ = 0;
};

static_assert(gradsync::Wire<StochasticBf16>);
