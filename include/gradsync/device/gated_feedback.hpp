#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "gradsync/core/device.hpp"

namespace gradsync::detail {

/// `BlockKernels::quantize_with` for a device that has only the calls of `Device`. Those cannot
/// judge a residual element by element, so it is kept or dropped as a whole, by its norm. Gates
/// make that choice, and the host does not wait.
class GatedFeedback {
 public:
  static constexpr std::size_t cell_count = 3;

  /// `cells` is fp64 scratch on the device.
  GatedFeedback(Device& device, View cells, Stream stream)
      : device_(device), cells_(cells), stream_(stream) {}

  /// The elements in `[skip_begin, skip_end)` get no feedback. It may zero the rest of `residual`.
  void quantize(View blocks, View values, View residual, std::size_t skip_begin,
                std::size_t skip_end) const {
    if (values.count == 0) return;
    const auto outside = [&](View view) {
      return std::array{view.slice(0, skip_begin), view.slice(skip_end, view.count - skip_end)};
    };
    const std::array targets = outside(values);
    const std::array errors = outside(residual);
    const Gate if_too_large{squared_ratio(errors, targets), largest_ratio};
    for (std::size_t part = 0; part < targets.size(); ++part) {
      if (targets[part].count == 0) continue;
      const Transfer drop = zeroing(errors[part]);
      device_.transfer({&drop, 1}, stream_, if_too_large);
      device_.transfer({targets[part], errors[part], 1, true}, stream_);
    }
    device_.quantize(blocks, values, stream_);
  }

 private:
  /// Half a code on every value, beside one that sets the block's scale, is just below this.
  static constexpr double largest_ratio = 1.0 / 32;

  /// The squared norm of `above` over that of `below`, and huge if that one is 0.
  [[nodiscard]] const double* squared_ratio(std::span<const View> above,
                                            std::span<const View> below) const {
    auto* const cells = static_cast<double*>(cells_.data);
    device_.measure(above, 1, &cells[0], stream_);
    device_.measure(below, 1, &cells[1], stream_);
    // Clipping to less than any fp32 value divides by the norm.
    constexpr double tiny = 1e-50;
    const View ratio = cells_.slice(2, 1);
    device_.transfer({ratio, cells_.slice(0, 1), 1 / (tiny * tiny)}, stream_);
    for (const View from : {cells_.slice(0, 1), ratio}) {
      const Transfer divide{ratio, from, 1 / tiny};
      device_.transfer({&divide, 1}, stream_, {&cells[1], tiny});
    }
    return &cells[2];
  }

  Device& device_;
  View cells_;
  Stream stream_;
};

}  // namespace gradsync::detail
