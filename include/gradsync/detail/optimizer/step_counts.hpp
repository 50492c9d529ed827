#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/agreement.hpp"

namespace gradsync::detail {

/// How often each parameter has been updated, on every rank. The counts are fp64 in device memory,
/// since on a GPU only the device may know whether a step is finite. After them stands the sum of
/// all updates' squared norms, which tells one run's checkpoint from another's.
class StepCounts {
 public:
  /// Collective.
  StepCounts(Channel& channel, std::size_t parameters, Stream stream)
      : device_(channel.device()), on_host_(parameters + 1) {
    run_or_throw_on_all(
        channel, [&] { memory_ = device_.allocate(((2 * parameters) + 1) * sizeof(double)); });
    counts_ = View(memory_.get(), parameters + 1, DType::f64, device_.memory());
    ones_ = counts_.slice(counts_.count, parameters);
    if (parameters > 0) device_.write(ones_, std::vector(parameters, 1.0).data(), stream);
    device_.transfer(zeroing(counts_), stream);
    transfers_.reserve(parameters + 1);
  }

  /// Counts an update of `ids`, which ascend, if `squared_norm` is finite.
  void advance(std::span<const ParamId> ids, ConstView squared_norm, Stream stream) {
    transfers_.assign(1, {counts_.slice(ones_.count, 1), squared_norm, 1, true});
    for (std::size_t first = 0, end = 0; first < ids.size(); first = end) {
      for (end = first + 1; end < ids.size() && ids[end] == ids[end - 1] + 1;) ++end;
      transfers_.push_back(
          {counts_.slice(ids[first], end - first), ones_.slice(0, end - first), 1, true});
    }
    device_.transfer(transfers_, stream, Gate{static_cast<const double*>(squared_norm.data)});
  }

  [[nodiscard]] const double* address(ParamId id) const noexcept {
    return static_cast<const double*>(counts_.data) + id;
  }

  /// The counts and then the sum. It waits for `stream`, and is valid until the next call.
  std::span<const double> read(Stream stream) {
    device_.read(on_host_.data(), counts_, stream);
    return on_host_;
  }

  /// The reverse of `read`.
  void write(std::span<const double> numbers, Stream stream) {
    device_.write(counts_, numbers.data(), stream);
  }

 private:
  Device& device_;
  Buffer memory_;
  View counts_;
  View ones_;
  std::vector<double> on_host_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradsync::detail
