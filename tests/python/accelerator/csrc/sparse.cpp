// Sparse COO tensors, as far as an embedding's gradient needs them.

#include <ATen/ATen.h>
#include <torch/library.h>

#include <vector>

#include "device.hpp"

namespace sim::accelerator {
namespace {

/// For kernels that reach the indices and the values only through dense operators.
void run_sparse_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

/// The host waits, as it does on CUDA for the number of rows.
at::Tensor coalesce_rows(const at::Tensor& tensor) {
  return tensor.cpu().coalesce().to(tensor.device(), tensor.scalar_type(), /*non_blocking=*/true);
}

at::Tensor& add_to(at::Tensor& sum, const at::Tensor& part, const at::Scalar& alpha) {
  const at::Tensor values = part._values().mul(alpha);
  if (!sum.is_sparse()) {
    c10::List<std::optional<at::Tensor>> indices;
    for (const at::Tensor& row : part._indices().unbind()) indices.push_back(row);
    return sum.index_put_(indices, values, /*accumulate=*/true);
  }
  return sum.copy_(at::_sparse_coo_tensor_unsafe(at::cat({sum._indices(), part._indices()}, 1),
                                                 at::cat({sum._values(), values}), sum.sizes(),
                                                 sum.options()));
}

at::Tensor add_up(const at::Tensor& first, const at::Tensor& second, const at::Scalar& alpha) {
  at::Tensor sum = first.clone();
  return add_to(sum, second, alpha);
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  for (const char* name : {"_sparse_coo_tensor_with_dims",
                           "_sparse_coo_tensor_with_dims_and_tensors",
                           "empty.memory_format",
                           "empty_like",
                           "clone",
                           "copy_",
                           "copy_sparse_to_sparse_",
                           "zero_",
                           "sparse_resize_",
                           "sparse_resize_and_clear_",
                           "resize_as_sparse_",
                           "sparse_dim",
                           "dense_dim",
                           "_nnz",
                           "_indices",
                           "_values",
                           "indices",
                           "values",
                           "is_coalesced",
                           "_coalesced_",
                           "_to_dense"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<run_sparse_cpu_kernel>());
  }
  m.impl("_coalesce", coalesce_rows);
  m.impl("add_.Tensor", add_to);
  m.impl("add.Tensor", add_up);
}

}  // namespace
}  // namespace sim::accelerator
