#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "gradsync/core/parameter.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::detail::bench {

/// The sums behind a relative error in the Euclidean norm.
struct Distance {
  double difference = 0;
  double reference = 0;

  /// Infinite if some value was not finite.
  [[nodiscard]] double relative() const {
    if (!std::isfinite(difference)) return std::numeric_limits<double>::infinity();
    return reference == 0 ? 0 : std::sqrt(difference / reference);
  }
};

/// The gradients that the ranks contribute, and their mean in fp64. They are bell-shaped, and
/// repeat with a prime period, so that any size is quick to fill and to check.
class Values {
 public:
  Values(DType dtype, int rank, int ranks, std::size_t elements)
      : period_(std::min<std::size_t>(elements, 65'521)), mine_(period_), mean_(period_) {
    for (std::size_t i = 0; i < period_; ++i) {
      for (int r = 0; r < ranks; ++r) mean_[i] += rounded(drawn(r, i), dtype);
      mean_[i] /= ranks;
      mine_[i] = rounded(drawn(rank, i), dtype);
    }
  }

  /// Writes this rank's values, from the model's element `first` on.
  void fill(Device& device, View to, std::size_t first) const {
    std::vector<double> staged(std::min(period_, to.count));
    in_periods(to, first, [&](View part, std::size_t at) {
      host_device().transfer({{staged.data(), part.count, part.dtype}, {&mine_[at], part.count}},
                             {});
      device.write(part, staged.data(), {});
    });
  }

  /// Adds how far `scale` times `found` is from the mean.
  void compare(Device& device, ConstView found, std::size_t first, double scale,
               Distance& distance) const {
    std::vector<double> staged(std::min(period_, found.count));
    in_periods(found, first, [&](ConstView part, std::size_t at) {
      device.read(staged.data(), part, {});
      for (std::size_t i = 0; i < part.count; ++i) {
        const double difference = (scale * element(staged.data(), part.dtype, i)) - mean_[at + i];
        distance.difference += difference * difference;
        distance.reference += mean_[at + i] * mean_[at + i];
      }
    });
  }

 private:
  template <class AnyView, class Visit>
  void in_periods(AnyView view, std::size_t first, Visit visit) const {
    for (std::size_t done = 0; done < view.count;) {
      const std::size_t at = (first + done) % period_;
      const std::size_t count = std::min(period_ - at, view.count - done);
      visit(view.slice(done, count), at);
      done += count;
    }
  }

  /// The sum of four uniform numbers, from one round of SplitMix64.
  static double drawn(int rank, std::size_t index) {
    std::uint64_t bits =
        ((static_cast<std::uint64_t>(rank) << 32U) + index + 1) * 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    bits ^= bits >> 31U;
    double sum = 0;
    for (int part = 0; part < 4; ++part, bits >>= 16U) sum += static_cast<double>(bits & 0xffffU);
    return (sum / 65'535) - 2;
  }

  static double rounded(double value, DType dtype) {
    const auto single = static_cast<float>(value);
    if (dtype == DType::f16) return static_cast<float>(Half(single));
    if (dtype == DType::bf16) return static_cast<float>(BFloat16(single));
    return dtype == DType::f32 ? single : value;
  }

  static double element(const void* data, DType dtype, std::size_t i) {
    if (dtype == DType::f32) return static_cast<const float*>(data)[i];
    if (dtype == DType::f64) return static_cast<const double*>(data)[i];
    if (dtype == DType::f16) return static_cast<float>(static_cast<const Half*>(data)[i]);
    return static_cast<float>(static_cast<const BFloat16*>(data)[i]);
  }

  std::size_t period_;
  std::vector<double> mine_;
  std::vector<double> mean_;
};

/// A tensor for each parameter, in one block of memory.
class Tensors {
 public:
  Tensors() = default;

  /// Each begins at a multiple of `alignment` elements. `allocate` takes a number of bytes.
  template <class Allocate>
  Tensors(const std::vector<Parameter>& parameters, DType dtype, Memory where,
          std::size_t alignment, Allocate allocate) {
    const auto room = [&](const Parameter& parameter) {
      return (parameter.count() + alignment - 1) / alignment * alignment;
    };
    std::size_t total = 0;
    for (const Parameter& parameter : parameters) total += room(parameter);
    memory_ = allocate(total * size_of(dtype));
    flat_ = View(memory_.get(), total, dtype, where);
    std::size_t offset = 0;
    for (const Parameter& parameter : parameters) {
      tensors_.push_back(flat_.slice(offset, parameter.count()));
      offset += room(parameter);
    }
  }

  [[nodiscard]] const Buffer& memory() const { return memory_; }
  [[nodiscard]] View flat() const { return flat_; }
  [[nodiscard]] std::size_t size() const { return tensors_.size(); }
  View operator[](ParamId id) const { return tensors_[id]; }

 private:
  Buffer memory_;
  View flat_;
  std::vector<View> tensors_;
};

}  // namespace gradsync::detail::bench
