// Under nvcc the vectors are on the GPU. Under g++ they use Thrust's CPP system, on the host.

#include "gradsync/adapters/thrust.hpp"

#include <doctest/doctest.h>
#include <thrust/copy.h>

#include <vector>

#include "gradsync/reducer.hpp"
#ifdef __CUDACC__
#include "gradsync/backend/nccl.cuh"
#endif

namespace {

TEST_CASE("a thrust::device_vector is a gradient, and a parameter's own gradient memory") {
  using namespace gradsync;
#ifdef __CUDACC__
  constexpr Memory memory = Memory::cuda;
  backend::Any backend = backend::Nccl(backend::Threads{});
#else
  constexpr Memory memory = Memory::host;
  backend::Any backend = backend::Threads{};
#endif
  const thrust::device_vector<float> part(5, 1.5F);
  thrust::device_vector<float> sum(5, 0.0F);
  static_assert(!std::is_constructible_v<View, const thrust::device_vector<float>&>);
  const View place = sum;
  CHECK(place.memory == memory);
  CHECK(place.count == 5);

  Reducer reducer({{"w", {5}, DType::f32, memory, nullptr, place.data}}, std::move(backend));
  reducer.add(0, part);
  reducer.add(0, part);
  reducer.finish();
  std::vector<float> result(5);
  thrust::copy(sum.begin(), sum.end(), result.begin());
  CHECK((result == std::vector<float>(5, 3)));
}

}  // namespace
