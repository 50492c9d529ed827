#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/utils/pybind.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "gradsync/adapters/torch/detail/tensor.hpp"
#include "nccl.hpp"

namespace gradsync::python {

/// Reads the `Gpu` of gradsync/torch/_gpu.py, which is `None` on the CPU. The caller holds the GIL.
class Gpu {
 public:
  Gpu(const py::object& gpu, at::Device device) {
    if (gpu.is_none()) return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): Python chooses the function by the device's type
    make_ = reinterpret_cast<Make>(gpu.attr("backend").cast<std::uintptr_t>());
    // One of PyTorch's own, so that a communication hook's operators can run on it.
    stream_ = c10::impl::VirtualGuardImpl(device.type())
                  .getStreamFromGlobalPool(device, gpu.attr("high_priority").cast<bool>());
    settings_ = {
        .device = device.index(),
        .stream = Stream(stream_->native_handle()),
        .allocator = [ours = *stream_](std::size_t bytes,
                                       Stream stream) { return allocate(bytes, stream, ours); },
        .config = gpu.attr("config").cast<std::map<std::string, int>>(),
        .network = gpu.attr("network").cast<std::string>(),
        .register_buffers = gpu.attr("register_buffers").cast<bool>()};
  }

  /// Where collectives run.
  [[nodiscard]] std::optional<c10::Stream> stream() const noexcept { return stream_; }

  /// The backend for the device. It does not need the GIL.
  [[nodiscard]] backend::Any backend_over(backend::Any host) const {
    if (make_ != nullptr) make_(host, settings_);
    return host;
  }

 private:
  using Make = decltype(&gradsync_nccl_backend);

  static Buffer allocate(std::size_t bytes, Stream stream, c10::Stream ours) {
    const at::Device device = ours.device();
    c10::OptionalStreamGuard guard;
    if (stream == Stream(ours.native_handle())) guard.reset_stream(ours);
    const auto tensor = std::make_shared<at::Tensor>(
        at::empty({static_cast<std::int64_t>(bytes)}, at::TensorOptions(at::kByte).device(device)));
    return {tensor, tensor->data_ptr()};
  }

  Make make_ = nullptr;
  std::optional<c10::Stream> stream_;
  GpuSettings settings_;
};

}  // namespace gradsync::python
