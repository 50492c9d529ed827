#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "gradsync/core/device.hpp"

namespace train {

/// fp32 or bf16 values in the backend's memory. The model computes in fp32 on the host whatever the
/// backend is, so these arrays stand for the tensors that a real framework has on its device.
class DeviceArray {
 public:
  DeviceArray(gradsync::Device& device, std::size_t count, gradsync::DType dtype)
      : device_(&device),
        memory_(device.allocate(count * gradsync::size_of(dtype))),
        view_(memory_.get(), count, dtype, device.memory()) {}

  [[nodiscard]] gradsync::View view() const { return view_; }

  void write(std::span<const float> values) {
    if (values.empty()) return;
    if (view_.dtype == gradsync::DType::f32) return device_->write(view_, values.data(), {});
    narrow_.resize(values.size());
    std::ranges::transform(values, narrow_.begin(), [](float v) { return gradsync::BFloat16(v); });
    device_->write(view_, narrow_.data(), {});
  }

  void read(std::span<float> values) {
    if (view_.dtype == gradsync::DType::f32) return device_->read(values.data(), view_, {});
    narrow_.resize(view_.count);
    device_->read(narrow_.data(), view_, {});
    std::ranges::transform(narrow_, values.begin(), [](auto v) { return static_cast<float>(v); });
  }

 private:
  gradsync::Device* device_;
  gradsync::Buffer memory_;
  gradsync::View view_;
  std::vector<gradsync::BFloat16> narrow_;
};

}  // namespace train
