#include <array>

#include "gradsync/adapters/dlpack.hpp"
#include "support/gpu.hpp"

namespace dlpack_cuda_test {

using namespace gradsync;

void reduce_transposed_tensor(const gpu::Rank& rank) {
  std::array<std::int64_t, 2> shape{2, 3};
  std::array<std::int64_t, 2> strides{1, 2};
  const DLDevice device{kDLCUDA, rank.rank};
  const gpu::Tensor values(6, DType::f32);
  DLTensor tensor{values.view.data, device, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 0};
  DlpackModel model;
  model.append("w", tensor);
  const gpu::Queue stream;
  const double r = rank.rank;
  const gpu::Tensor given({-1, r, r + 1, r + 2, r + 3, r + 4, r + 5}, DType::f32);
  Reducer reducer(model, rank.backend());

  tensor.data = given.view.data;
  tensor.byte_offset = sizeof(float);
  DLTensor bad = tensor;
  bad.strides = nullptr;
  gpu::check_throws<UsageError>("other strides", [&] { model.add(reducer, 0, bad, stream); });
  bad = tensor;
  bad.device.device_id = 7;
  gpu::check_throws<UsageError>("is on GPU 7", [&] { model.add(reducer, 0, bad, stream); });

  model.add(reducer, 0, tensor, stream, given.memory);
  reducer.finish(stream);
  auto* result = model.gradient<DLManagedTensor>(reducer, 0);
  const DLTensor& mean = result->dl_tensor;
  CHECK((mean.device.device_type == kDLCUDA && mean.device.device_id == rank.rank));
  CHECK((mean.strides[0] == 1 && mean.strides[1] == 2));
  CHECK(gpu::values_of({mean.data, 6, DType::f32, Memory::cuda}, stream) ==
        gpu::Values{0.5, 1.5, 2.5, 3.5, 4.5, 5.5});
  result->deleter(result);
}

TEST_CASE("CUDA tensors are reduced in their parameter's layout, and others are refused") {
  gpu::on_each_schedule([] { gpu::on_ranks(2, reduce_transposed_tensor); });
}

}  // namespace dlpack_cuda_test
