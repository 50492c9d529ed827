#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

#include "gradsync/detail/util/bits.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::detail {

/// This rank's share of a step's squared norm, on the host. Each rank adds up the squares of its
/// own slices while their results are in its cache, which saves a pass over the gradients.
class SliceSquares {
 public:
  SliceSquares(std::size_t parameters, bool wanted) : by_id_(wanted ? parameters : 0) {}

  [[nodiscard]] bool wanted() const noexcept { return !by_id_.empty(); }

  void begin_step() noexcept {
    std::ranges::fill(by_id_, 0.0);
    whole_ = wanted();
  }

  void add(ParamId id, View result) {
    double squares = 0;
    host_device().measure({&result, 1}, 1, &squares, {});
    by_id_[id] += squares;
  }

  /// Some result was stored, or changed, without being added.
  void miss() noexcept { whole_ = false; }

  /// Empty unless it covers the step.
  [[nodiscard]] std::optional<double> share(Bits used) const noexcept {
    if (!whole_) return std::nullopt;
    double total = 0;
    for (ParamId id = 0; id < by_id_.size(); ++id) total += used[id] ? by_id_[id] : 0;
    return total;
  }

 private:
  std::vector<double> by_id_;
  bool whole_ = false;
};

}  // namespace gradsync::detail
