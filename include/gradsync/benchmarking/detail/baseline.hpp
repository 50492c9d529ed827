#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "gradsync/benchmarking/detail/result.hpp"
#include "gradsync/benchmarking/detail/values.hpp"

namespace gradsync::detail::bench {

/// The platform's plain all-reduce of one flat buffer, in slices. It takes no mean.
class Baseline {
 public:
  /// Collective. With `copies`, moving the gradients into the buffer is timed too.
  Baseline(Group& group, Platform& platform, const std::vector<Parameter>& parameters,
           DType accumulation, bool copies)
      : group_(group),
        platform_(platform),
        copies_(copies),
        buffer_(parameters, accumulation, platform.device().memory(), 1,
                [&](std::size_t bytes) { return platform.allocate(bytes); }),
        summed_(buffer_.flat()) {
    // For want of a 16-bit sum it takes as many bytes for fp32, which is the least it could cost.
    if (size_of(accumulation) == 2 && !platform.sums_16_bits()) {
      summed_ = summed_.reinterpret(DType::f32);
    }
  }

  /// This rank's seconds.
  double step(const Tensors& gradients, std::size_t slice_bytes) {
    copying_.clear();
    for (ParamId id = 0; id < gradients.size(); ++id)
      copying_.push_back({buffer_[id], gradients[id]});
    if (!copies_) platform_.device().transfer(copying_, {});
    platform_.synchronize();
    group_.line_up();
    const auto start = Clock::now();
    if (copies_) platform_.device().transfer(copying_, {});
    const std::size_t slice = std::max<std::size_t>(slice_bytes / size_of(summed_.dtype), 1);
    for (std::size_t first = 0; first < summed_.count; first += slice) {
      platform_.all_reduce(summed_.slice(first, std::min(slice, summed_.count - first)));
    }
    platform_.synchronize();
    return Seconds(Clock::now() - start).count();
  }

  /// Tries slices from 64 KiB to the whole buffer or 1 GiB, in turns. All ranks get one answer.
  std::size_t best_slice(const Tensors& gradients, const std::function<void()>& after_step) {
    const std::size_t bytes = buffer_.flat().bytes();
    std::vector<std::size_t> slices;
    for (const std::size_t kibibytes : {64U, 256U, 1024U, 4096U, 25U << 10U, 1U << 20U}) {
      add_once(slices, std::min(kibibytes << 10U, bytes));
    }
    if (slices.size() == 1) return slices.front();
    std::vector<std::vector<double>> times(slices.size());
    for (auto rounds = std::clamp<std::size_t>((64U << 20U) / bytes, 3, 15); rounds > 0; --rounds) {
      for (std::size_t i = 0; i < slices.size(); ++i) {
        group_.take_largest({&times[i].emplace_back(step(gradients, slices[i])), 1});
        after_step();
      }
    }
    std::size_t best = 0;
    for (std::size_t i = 1; i < slices.size(); ++i) {
      if (median(times[i]) < median(times[best])) best = i;
    }
    return slices[best];
  }

  /// Of the last step, on the worst rank.
  std::optional<double> error(const Values& values) {
    if (summed_.dtype != buffer_.flat().dtype) return std::nullopt;
    Distance distance;
    values.compare(platform_.device(), summed_, 0, 1.0 / group_.size(), distance);
    double error = distance.relative();
    group_.take_largest({&error, 1});
    return error;
  }

 private:
  Group& group_;
  Platform& platform_;
  bool copies_;
  Tensors buffer_;
  View summed_;
  std::vector<Transfer> copying_;
};

}  // namespace gradsync::detail::bench
