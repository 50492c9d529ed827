#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/dlpack/tensor.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {

/// A model whose tensors are DLPack's. Append its parameters, build a reducer from it, and pass
/// gradients in and out through it.
///
/// It never calls a tensor's deleter. What it cannot represent is a `UsageError` that names the
/// parameter. Its const members may be called from several threads.
class DlpackModel {
 public:
  /// Returns the new parameter's id. The values are floating point, on the host or on the one GPU
  /// of this model, and dense in some order of their axes, which the gradient then has too.
  ///
  /// If that order is not row-major, the reducer's name for the parameter ends in it, as in
  /// "kernel (axes 1, 0)", so that ranks with different orders get a `MismatchError`. Values that
  /// are flagged read-only or copied are not shown to the reducer, which then cannot broadcast,
  /// gather or check them. Others must stay where they are for as long as it may.
  template <DlpackTensor T>
  ParamId append(const std::string& name, const T& values) {
    const detail::dlpack::Tensor tensor(values, name, "the tensor");
    Layout layout{name, Shape(tensor.shape.begin(), tensor.shape.end()), axes_of(tensor),
                  tensor.device};
    if (!parameters_.empty()) require_device(tensor, 0);

    Parameter parameter{name, layout.shape, tensor.view.dtype, tensor.view.memory};
    if (tensor.writable) parameter.data = tensor.view.data;
    if (!std::ranges::is_sorted(layout.axes)) {
      const auto axis = [&](std::size_t i) { return detail::cat(layout.axes[i]); };
      parameter.name +=
          detail::cat(" (axes ", detail::list(layout.axes.size(), limits::dimensions, axis), ")");
    }
    parameters_.push_back(std::move(parameter));
    layouts_.push_back(std::move(layout));
    return parameters_.size() - 1;
  }

  /// The parameters, as a reducer's constructor takes them.
  [[nodiscard]] auto begin() const noexcept { return parameters_.begin(); }
  [[nodiscard]] auto end() const noexcept { return parameters_.end(); }

  /// `reducer.add` for a tensor of the parameter's shape. On the host it may have any strides, at
  /// the price of an allocation and a copy if they are not the parameter's. On a GPU they must be.
  template <DlpackTensor T>
  void add(ReducerBase& reducer, ParamId id, const T& gradient, Stream stream = {},
           Owner owner = {}) const {
    const Layout& layout = layout_of(reducer, id);
    const detail::dlpack::Tensor tensor(gradient, layout.name, "the gradient");
    if (!std::ranges::equal(tensor.shape, layout.shape)) {
      tensor.refuse(detail::cat("has the shape ", detail::dlpack::shape_text(tensor.shape),
                                ", not ", detail::dlpack::shape_text(layout.shape), "."));
    }
    require_device(tensor, id);
    if (tensor.is_dense(layout.axes)) return reducer.add(id, tensor.view, stream, std::move(owner));
    if (tensor.view.memory != Memory::host) {
      tensor.refuse(
          "is on a GPU and has other strides than its parameter. Copy it to that layout.");
    }
    const auto packed = std::make_shared<std::vector<std::byte>>(tensor.view.bytes());
    tensor.pack(layout.axes, packed->data());
    reducer.add(id, ConstView(packed->data(), tensor.view.count, tensor.view.dtype), stream,
                packed);
  }

  /// `reducer.gradient(id)` as a `DLManagedTensor` or a `DLManagedTensorVersioned`, with no copy,
  /// or null if there is none. It has the parameter's shape and strides; a shard that is only a
  /// part of it has one dimension. The memory lives until the caller calls the deleter, and holds
  /// this gradient until the next contribution or `clear`.
  template <DlpackTensor Managed>
    requires(!std::same_as<Managed, DLTensor>)
  [[nodiscard]] Managed* gradient(const ReducerBase& reducer, ParamId id) const {
    const Layout& layout = layout_of(reducer, id);
    if (!reducer.has_gradient(id)) return nullptr;
    const View view = reducer.gradient(id);

    auto loan = std::make_unique<Loan<Managed>>();
    loan->storage = reducer.storage(id);
    if (view.count == parameters_[id].count()) {
      loan->shape = layout.shape;
      loan->strides = layout.strides(view.count);
    } else {
      loan->shape = {static_cast<std::int64_t>(view.count)};
      loan->strides = {1};
    }

    Managed& managed = loan->managed;
    if constexpr (requires { managed.version; })
      managed.version = {detail::dlpack::major_version, 0};
    DLTensor& tensor = managed.dl_tensor;
    tensor.data = view.data;
    // The reducer's memory is plain, even where the parameter's is pinned or managed.
    tensor.device = view.memory == Memory::host ? DLDevice{kDLCPU, 0}
                                                : DLDevice{kDLCUDA, layout.device.device_id};
    for (const auto& [dtype, type] : detail::dlpack::types) {
      if (dtype == view.dtype) tensor.dtype = type;
    }
    tensor.ndim = static_cast<int>(loan->shape.size());
    tensor.shape = loan->shape.data();
    tensor.strides = loan->strides.data();
    managed.deleter = [](Managed* self) { delete static_cast<Loan<Managed>*>(self->manager_ctx); };
    managed.manager_ctx = loan.release();
    return &managed;
  }

 private:
  struct Layout {
    std::string name;
    Shape shape;
    std::vector<std::size_t> axes;  // the outermost in memory first
    DLDevice device;

    [[nodiscard]] Shape strides(std::size_t count) const {
      Shape result(shape.size());
      std::int64_t stride = 1;
      for (std::size_t i = axes.size(); i-- > 0;) {
        result[axes[i]] = stride;
        if (count > 0) stride *= shape[axes[i]];
      }
      return result;
    }
  };

  template <class Managed>
  struct Loan {
    Managed managed{};
    Shape shape;
    Shape strides;
    Owner storage;
  };

  static std::vector<std::size_t> axes_of(const detail::dlpack::Tensor& tensor) {
    std::vector<std::size_t> axes(tensor.shape.size());
    std::iota(axes.begin(), axes.end(), std::size_t{0});
    if (tensor.is_dense(axes)) return axes;
    // Axes of one element go first whatever their strides, so that equal layouts get equal orders.
    std::ranges::sort(axes, std::greater(), [&](std::size_t axis) {
      return std::pair(tensor.shape[axis] == 1 ? INT64_MAX : tensor.strides[axis], axis);
    });
    if (!tensor.is_dense(axes)) {
      tensor.refuse(detail::cat(
          "has the strides ", detail::dlpack::shape_text({tensor.strides.data(), axes.size()}),
          " for the shape ", detail::dlpack::shape_text(tensor.shape),
          ", which leave gaps, overlap or run backwards. Make it contiguous."));
    }
    return axes;
  }

  void require_device(const detail::dlpack::Tensor& tensor, ParamId like) const {
    const auto where = [](Memory memory, DLDevice device) {
      return memory == Memory::host ? std::string("the host")
                                    : detail::cat("GPU ", device.device_id);
    };
    const Memory memory = parameters_[like].memory;
    const DLDevice device = layouts_[like].device;
    if (tensor.view.memory != memory ||
        (memory == Memory::cuda && tensor.device.device_id != device.device_id)) {
      tensor.refuse(detail::cat("is on ", where(tensor.view.memory, tensor.device),
                                ", but the model is on ", where(memory, device), "."));
    }
  }

  [[nodiscard]] const Layout& layout_of(const ReducerBase& reducer, ParamId id) const {
    if (id >= parameters_.size()) {
      throw UsageError(
          detail::cat("there is no parameter ", id, ": the model has ", parameters_.size(), "."));
    }
    const Parameter& own = parameters_[id];
    const auto theirs = reducer.parameters();
    if (id >= theirs.size() || theirs[id].name != own.name || theirs[id].shape != own.shape) {
      throw UsageError(detail::cat(detail::quote(layouts_[id].name),
                                   " is not in this reducer. Build it after the last append."),
                       {.parameters = {layouts_[id].name}});
    }
    return layouts_[id];
  }

  std::vector<Parameter> parameters_;
  std::vector<Layout> layouts_;
};

}  // namespace gradsync
