#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "gradsync/core/wire.hpp"
#include "gradsync/detail/plan/model.hpp"
#include "gradsync/detail/util/bits.hpp"

namespace gradsync::detail {

/// Where a bucket's elements stand in its flat form.
struct FlatLayout {
  std::vector<Segment> segments;  ///< By position.
  std::vector<std::size_t> bounds;

  [[nodiscard]] std::size_t count() const noexcept { return bounds.back(); }
};

/// Moves each parameter that a checked plan has split into the bucket of its last piece.
inline void join_split_tensors(Plan& plan, const Model& model) {
  for (Bucket& bucket : plan) {
    std::erase_if(bucket, [&](const Piece& piece) {
      return piece.offset + piece.count != model.count(piece.id);
    });
    for (Piece& piece : bucket) piece = {piece.id, 0, model.count(piece.id)};
  }
  std::erase_if(plan, [](const Bucket& bucket) { return bucket.empty(); });
}

/// The pieces in order, cut into equal slices.
inline FlatLayout even_layout(const Bucket& bucket, std::size_t ranks, std::size_t alignment) {
  FlatLayout layout;
  std::size_t position = 0;
  for (const Piece& piece : bucket) {
    layout.segments.push_back({piece, position});
    position += round_up(piece.count, alignment);
  }
  const std::size_t slice = round_up((position + ranks - 1) / ranks, alignment);
  for (std::size_t r = 0; r <= ranks; ++r) layout.bounds.push_back(r * slice);
  return layout;
}

/// Each rank's shards of the pieces, rank after rank.
inline FlatLayout sharded_layout(const Bucket& bucket, const Model& model, std::size_t ranks,
                                 std::size_t alignment) {
  std::vector<std::vector<Segment>> owned(ranks);
  std::vector<std::size_t> lengths(ranks);
  for (const Piece& piece : bucket) {
    for (const Shard& shard : model.shards(piece.id)) {
      const std::size_t begin = std::max(piece.offset, shard.offset);
      const std::size_t end = std::min(piece.offset + piece.count, shard.offset + shard.count);
      if (begin >= end) continue;
      const auto r = static_cast<std::size_t>(shard.rank);
      owned[r].push_back({{piece.id, begin, end - begin}, lengths[r], shard.rank});
      lengths[r] += round_up(end - begin, alignment);
    }
  }
  // Backends are fastest on equal slices, so pad to those when it costs an eighth or less.
  std::size_t total = 0;
  for (const std::size_t length : lengths) total += length;
  const std::size_t longest = *std::max_element(lengths.begin(), lengths.end());
  const bool pad = longest * ranks <= total + (total / 8);

  FlatLayout layout{{}, {0}};
  for (std::size_t r = 0; r < ranks; ++r) {
    for (Segment segment : owned[r]) {
      segment.position += layout.bounds[r];
      layout.segments.push_back(segment);
    }
    layout.bounds.push_back(layout.bounds[r] + (pad ? longest : lengths[r]));
  }
  return layout;
}

}  // namespace gradsync::detail
