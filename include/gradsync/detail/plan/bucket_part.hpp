#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "gradsync/core/wire.hpp"

namespace gradsync::detail {

/// Stretches of a bucket's flat form, put together as a smaller bucket with a slice for each.
class BucketPart {
 public:
  void begin(const BucketShape& whole) {
    whole_ = &whole;
    segments_.clear();
    bounds_.assign(1, 0);
  }

  /// Adds the flat positions from `first` to `last` as the next slice.
  void add_slice(std::size_t first, std::size_t last) {
    const auto slice = static_cast<int>(bounds_.size()) - 1;
    const std::span<const Segment> all = whole_->segments;
    auto next = std::ranges::partition_point(
        all, [&](const Segment& one) { return one.position + one.piece.count <= first; });
    for (; first < last && next != all.end() && next->position < last; ++next) {
      const std::size_t from = std::max(first, next->position);
      const std::size_t to = std::min(last, next->position + next->piece.count);
      const Piece piece{next->piece.id, next->piece.offset + (from - next->position), to - from};
      segments_.push_back({piece, bounds_.back() + (from - first), slice});
    }
    bounds_.push_back(bounds_.back() + (last - first));
  }

  /// Valid until the next change.
  [[nodiscard]] BucketShape shape() const noexcept {
    return {bounds_.back(), whole_->dtype, bounds_, whole_->sharded, segments_, whole_->parameters};
  }

 private:
  const BucketShape* whole_ = nullptr;
  std::vector<Segment> segments_;
  std::vector<std::size_t> bounds_;
};

}  // namespace gradsync::detail
