#pragma once

// PyTorch's tensors and streams in gradsync's terms.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/core/parameter.hpp"

namespace gradsync::detail::autograd {

/// The floating-point type of a tensor's elements, or of each half of a complex one.
inline std::optional<DType> floating_type(at::ScalarType type) {
  switch (c10::toRealValueType(type)) {
    case at::kFloat: return DType::f32;
    case at::kDouble: return DType::f64;
    case at::kHalf: return DType::f16;
    case at::kBFloat16: return DType::bf16;
    default: return std::nullopt;
  }
}

inline at::ScalarType scalar_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return at::kDouble;
    case DType::f16: return at::kHalf;
    case DType::bf16: return at::kBFloat16;
    default: return at::kFloat;
  }
}

/// CUDA, or a device outside PyTorch's tree whose memory and streams are CUDA's.
inline bool is_gpu(at::Device device) { return device.is_cuda() || device.is_privateuseone(); }

inline Memory memory_of(at::Device device) { return is_gpu(device) ? Memory::cuda : Memory::host; }

/// It changes whenever the tensor is written to.
inline std::int64_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  return version.enabled() ? version.current_version() : 0;
}

/// PyTorch's current stream on the device.
inline Stream current_stream(at::Device device) {
  if (!is_gpu(device)) return {};
  return Stream(c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle());
}

/// The memory of a tensor without gaps or overlaps. Other types than floating point are bytes.
inline View view_of(const at::Tensor& tensor) {
  const DType dtype = floating_type(tensor.scalar_type()).value_or(DType::u8);
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.nbytes() / size_of(dtype), dtype,
          memory_of(tensor.device())};
}

/// Whether a plain tensor can be its gradient. A Python subclass's own elements may be anywhere.
inline bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && (tensor.is_cpu() || is_gpu(tensor.device())) &&
         !tensor.is_nested() && !tensor.is_quantized();
}

inline bool is_subclass(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

/// Whether the tensor's elements are in plain memory that a backend can reach.
inline bool is_plain(const at::Tensor& tensor) { return is_dense(tensor) && !is_subclass(tensor); }

inline void require_plain(const std::string& name, const at::Tensor& tensor) {
  if (is_plain(tensor)) return;
  throw UsageError(cat(quote(name), " is not an ordinary dense tensor on the CPU or on CUDA. ",
                       "Put it on the ignore list."),
                   {.parameters = {name}});
}

/// How a parameter's gradient lies in memory: like the parameter, unless that has gaps or overlaps.
class Layout {
 public:
  Layout() = default;
  explicit Layout(const at::Tensor& parameter)
      : sizes_(parameter.sizes()), strides_(parameter.strides()) {
    if (parameter.is_non_overlapping_and_dense()) return;
    std::int64_t stride = 1;
    for (std::size_t d = sizes_.size(); d-- > 0;) {
      strides_[d] = std::exchange(stride, stride * std::max<std::int64_t>(sizes_[d], 1));
    }
  }

  /// Whether the tensor's memory has the elements in this order.
  [[nodiscard]] bool describes(const at::Tensor& tensor) const {
    if (tensor.layout() != at::kStrided || tensor.sizes() != at::IntArrayRef(sizes_)) return false;
    const at::IntArrayRef strides = tensor.strides();
    for (std::size_t d = 0; d < sizes_.size(); ++d) {
      if (sizes_[d] != 1 && strides[d] != strides_[d]) return false;
    }
    return !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
  }

  /// Whether the parameter's gradient would still have this layout.
  [[nodiscard]] bool describes_gradient_of(const at::Tensor& parameter) const {
    return describes(parameter) || Layout(parameter) == *this;
  }

  [[nodiscard]] at::Tensor empty(const at::TensorOptions& options) const {
    return at::empty_strided(sizes_, strides_, options);
  }

  /// A tensor in the reducer's memory, which keeps that alive.
  [[nodiscard]] at::Tensor over(View memory, Owner owner, const at::TensorOptions& options) const {
    if (memory.count == 0) return empty(options);
    return at::from_blob(
        memory.data, sizes_, strides_, [owner = std::move(owner)](void* /*data*/) {}, options,
        options.device());
  }

  /// Words for an order of dimensions that is not the usual one, so that ranks can compare it.
  [[nodiscard]] std::string order_text() const {
    std::vector<std::size_t> order(sizes_.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](std::size_t d) { return sizes_[d] <= 1; });
    std::ranges::stable_sort(order, {}, [&](std::size_t d) { return -strides_[d]; });
    if (std::ranges::is_sorted(order)) return {};
    return cat(" (dimensions stored as ",
               list(order.size(), order.size(), [&](std::size_t i) { return cat(order[i]); }), ")");
  }

  friend bool operator==(const Layout&, const Layout&) = default;

 private:
  at::DimVector sizes_;
  at::DimVector strides_;
};

}  // namespace gradsync::detail::autograd
