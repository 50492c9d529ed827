#pragma once

// A framework's own copy of the official header will do, if it is included first.
#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "gradsync/core/parameter.hpp"

namespace gradsync {

/// A `DLTensor`, a `DLManagedTensor` or a `DLManagedTensorVersioned`.
template <class T>
concept DlpackTensor = std::same_as<T, DLTensor> || std::same_as<decltype(T::dl_tensor), DLTensor>;

namespace detail::dlpack {

// Spelt out, since the headers before 1.0 lack them.
inline constexpr std::uint32_t major_version = 1;
inline constexpr std::uint64_t read_only_flag = 1;
inline constexpr std::uint64_t copied_flag = 2;

inline constexpr std::array<std::pair<DType, DLDataType>, 4> types{
    {{DType::f32, {kDLFloat, 32, 1}},
     {DType::f64, {kDLFloat, 64, 1}},
     {DType::f16, {kDLFloat, 16, 1}},
     {DType::bf16, {kDLBfloat, 16, 1}}}};

inline std::string type_name(DLDataType type) {
  constexpr std::array kinds{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const std::string scalar = type.code < kinds.size() ? cat(kinds[type.code], type.bits)
                                                      : cat(type.bits, "-bit code ", type.code);
  return type.lanes == 1 ? scalar : cat(scalar, "x", type.lanes);
}

inline std::string shape_text(std::span<const std::int64_t> shape) {
  return cat("[",
             list(shape.size(), limits::dimensions, [&](std::size_t i) { return cat(shape[i]); }),
             "]");
}

/// A DLPack tensor that gradsync can address. It refers to the original's shape.
class Tensor {
 public:
  /// Throws `UsageError` about `role` of the parameter `name`.
  template <DlpackTensor T>
  Tensor(const T& tensor, std::string_view name, const char* role) : name_(name), role_(role) {
    if constexpr (requires { tensor.version; }) {
      // In another major version, the fields after the deleter may lie elsewhere.
      if (tensor.version.major != major_version) {
        refuse(cat("has DLPack version ", tensor.version.major, ".", tensor.version.minor,
                   ". Ask its producer for version 1."));
      }
      writable = (tensor.flags & (read_only_flag | copied_flag)) == 0;
    }
    if constexpr (std::same_as<T, DLTensor>) {
      read(tensor);
    } else {
      read(tensor.dl_tensor);
    }
  }

  [[noreturn]] void refuse(const std::string& reason) const {
    throw UsageError(cat(role_, " of ", quote(name_), " ", reason),
                     {.parameters = {std::string(name_)}});
  }

  /// Whether the elements follow each other in memory when `axes` are nested in that order.
  [[nodiscard]] bool is_dense(std::span<const std::size_t> axes) const noexcept {
    std::int64_t expected = 1;
    for (std::size_t i = axes.size(); i-- > 0 && view.count > 0;) {
      if (shape[axes[i]] != 1 && strides[axes[i]] != expected) return false;
      expected *= shape[axes[i]];
    }
    return true;
  }

  /// Copies the elements of a host tensor to `to`, in that order.
  void pack(std::span<const std::size_t> axes, std::byte* to) const noexcept {
    switch (size_of(view.dtype)) {
      case 2: pack_from<2>(axes, 0, to); break;
      case 4: pack_from<4>(axes, 0, to); break;
      default: pack_from<8>(axes, 0, to);
    }
  }

  View view;  ///< `data` is the element whose indices are all 0.
  DLDevice device{};
  std::span<const std::int64_t> shape;
  std::array<std::int64_t, limits::dimensions> strides{};
  bool writable = true;  ///< Writing to it would change the producer's tensor.

 private:
  void read(const DLTensor& tensor) {
    device = tensor.device;
    view.memory = memory_of(tensor.device);
    view.dtype = dtype_for(tensor.dtype);
    read_layout(tensor);
    if (view.count == 0) return;
    if (tensor.data == nullptr) refuse("has a null pointer as its data.");
    view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  }

  void read_layout(const DLTensor& tensor) {
    if (tensor.ndim < 0 || std::cmp_greater(tensor.ndim, limits::dimensions)) {
      refuse(cat("has ", tensor.ndim, " dimensions. The limit is ", limits::dimensions, "."));
    }
    if (tensor.ndim > 0 && tensor.shape == nullptr) refuse("has a null pointer as its shape.");
    shape = {tensor.shape, static_cast<std::size_t>(tensor.ndim)};
    if (std::ranges::any_of(shape, [](std::int64_t extent) { return extent < 0; })) {
      refuse(cat("has a negative extent: ", shape_text(shape), "."));
    }
    if (std::ranges::find(shape, 0) != shape.end()) return;

    const auto most = static_cast<std::int64_t>(limits::total_bytes / size_of(view.dtype));
    std::int64_t count = 1;
    bool fits = tensor.byte_offset <= limits::total_bytes;
    for (std::size_t axis = shape.size(); fits && axis-- > 0;) {
      strides[axis] = tensor.strides == nullptr ? count : tensor.strides[axis];
      if (shape[axis] == 1) continue;  // its stride is never used, and may be anything
      const std::int64_t longest = most / (shape[axis] - 1);
      fits = shape[axis] <= most / count && -longest <= strides[axis] && strides[axis] <= longest;
      if (fits) count *= shape[axis];
    }
    if (!fits) refuse(cat("spans more than ", limits::total_bytes, " bytes, which is the limit."));
    view.count = static_cast<std::size_t>(count);
  }

  [[nodiscard]] Memory memory_of(DLDevice where) const {
    // As a number, since a producer may know devices that this header's enum does not.
    const auto type = same_bits<std::int32_t>(where.device_type);
    if (type == kDLCPU || type == kDLCUDAHost) return Memory::host;
    if (type == kDLCUDA || type == kDLCUDAManaged) return Memory::cuda;
    refuse(cat("is on DLPack device type ", type, ". Move it to the host or to a CUDA device."));
  }

  [[nodiscard]] DType dtype_for(DLDataType type) const {
    for (const auto& [dtype, known] : types) {
      if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return dtype;
    }
    refuse(cat("has the type ", type_name(type), ". Use fp16, bf16, fp32 or fp64",
               type.code == kDLComplex ? ", and view complex numbers as pairs of reals." : "."));
  }

  template <std::size_t Bytes>
  void pack_from(std::span<const std::size_t> axes, std::int64_t first,
                 std::byte*& to) const noexcept {
    const auto* base = static_cast<const std::byte*>(view.data);
    for (std::int64_t i = 0; i < shape[axes[0]]; ++i) {
      const std::int64_t element = first + (i * strides[axes[0]]);
      if (axes.size() > 1) {
        pack_from<Bytes>(axes.subspan(1), element, to);
      } else {
        std::memcpy(to, base + (element * static_cast<std::int64_t>(Bytes)), Bytes);
        to += Bytes;
      }
    }
  }

  std::string_view name_;
  const char* role_;
};

}  // namespace detail::dlpack
}  // namespace gradsync
