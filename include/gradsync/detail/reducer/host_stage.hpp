#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "gradsync/detail/plan/bucket_part.hpp"
#include "gradsync/detail/reducer/slice_squares.hpp"
#include "gradsync/detail/reducer/storage.hpp"

namespace gradsync::detail {

/// The part of a bucket's exchange that stays within a host. Each rank's slice has one sender on
/// each host, which sums it there and hands the result back. On one host, that is the rank itself.
class HostStage {
 public:
  HostStage(Channel& channel, const Storage& gradients)
      : channel_(channel), level_(ChannelControl::host_level(channel)), gradients_(gradients) {
    if (level_ == nullptr || level_->cross_host_ranks().empty()) return;
    const RankPlace mine = level_->place_of(channel.rank());
    host_ = static_cast<int>(mine.host);
    served_.resize(level_->hosts());
    for (int rank = 0; rank < channel.size(); ++rank) {
      const RankPlace place = level_->place_of(rank);
      if (place.sender != mine.sender) continue;
      served_[place.host].push_back(static_cast<std::size_t>(rank));
      rounds_ = std::max(rounds_, served_[place.host].size());
    }
  }

  /// 0 if the backend shares no memory.
  [[nodiscard]] std::size_t hosts() const noexcept { return level_ ? level_->hosts() : 0; }
  /// This host's position in a part.
  [[nodiscard]] int host() const noexcept { return host_; }
  /// How many parts this rank exchanges across hosts. A part has one rank's slice from each.
  [[nodiscard]] std::size_t parts() const noexcept { return rounds_; }

  /// Whether all ranks have a bucket's `runs` in the same location of shared memory. Collective,
  /// the first time that it is asked for this bucket of this plan.
  bool shares(std::size_t bucket, std::uint64_t plan, std::span<const View> runs) {
    if (bucket >= answers_.size()) answers_.resize(bucket + 1);
    Answer& answer = answers_[bucket];
    if (answer.plan != plan) {
      const std::uint64_t location = level_->location(runs);
      const auto combine = [&](auto words) { channel_.combine_bits(words); };
      answer = {plan, same_on_all_ranks(location, combine) && location != 0};
    }
    return answer.shared;
  }

  /// Collective, once shared `runs` hold this rank's contribution. One of the two sums follows.
  void begin(std::span<const View> runs) {
    const auto combine = [&](auto words) { channel_.combine_bits(words); };
    if (!same_on_all_ranks(level_->location(runs), combine)) {
      channel_.fail_together(MismatchError(
          "the ranks are exchanging different buckets. Every rank must finish every step."));
    }
  }

  /// Collective: the whole exchange of a job that has one host.
  void sum_on_one_host(const BucketShape& shape, double scale, Rounding rounding,
                       SliceSquares& squares) {
    constexpr std::size_t cached_elements = std::size_t{1} << 14U;
    std::size_t own = 0;
    for (const Segment& segment : part(shape, 0).segments) {
      const View all = gradients_.view(segment.piece);
      const std::size_t length = squares.wanted() ? cached_elements : all.count;
      for (std::size_t first = 0; first < all.count; first += length) {
        const View block = all.slice(first, std::min(length, all.count - first));
        level_->sum({&block, 1}, scale, !shape.sharded, rounding);
        if (squares.wanted()) squares.add(segment.piece.id, block);
      }
      own += all.bytes();
    }
    end(shape, own, rounding);
  }

  /// Sums over this host the slices that this rank sends. `share_results` must follow.
  void sum_for_other_hosts(const BucketShape& shape, double scale) {
    views_.clear();
    for (std::size_t index = 0; index < parts(); ++index) {
      for (const Segment& segment : part(shape, index).segments) {
        views_.push_back(gradients_.view(segment.piece));
      }
    }
    level_->sum(views_, scale, false, Rounding::none);
  }

  /// Valid until the next call.
  BucketShape part(const BucketShape& shape, std::size_t index) {
    part_.begin(shape);
    for (const std::vector<std::size_t>& ranks : served_) {
      if (index < ranks.size()) {
        part_.add_slice(shape.bounds[ranks[index]], shape.bounds[ranks[index] + 1]);
      } else {
        part_.add_slice(0, 0);
      }
    }
    return part_.shape();
  }

  /// A collective of the senders of a part.
  void all_senders(SubgroupCall call) {
    call.ranks = level_->cross_host_ranks();
    ChannelControl::collective(channel_, [&](Watch& watch) { level_->run_among(call, watch); });
  }

  /// Collective: gives the neighbours the results that they need.
  void share_results(const BucketShape& shape) {
    const std::size_t own = total_bytes(views_);
    if (!shape.sharded) level_->share(views_);
    for (std::size_t index = 1; shape.sharded && index < parts(); ++index) {
      views_.clear();  // the first part has the sender's own shards
      for (const Segment& segment : part(shape, index).segments) {
        if (segment.owner == host_) views_.push_back(gradients_.view(segment.piece));
      }
      level_->share(views_);
    }
    end(shape, own);
  }

 private:
  struct Answer {
    std::uint64_t plan = 0;
    bool shared = false;
  };

  /// The neighbours have read all of the bucket here but `own` bytes.
  void end(const BucketShape& shape, std::size_t own, Rounding rounding = Rounding::none) {
    std::size_t count = 0;
    for (const Segment& segment : shape.segments) count += segment.piece.count;
    const std::size_t read = bytes_on_wire((count * size_of(shape.dtype)) - own, rounding);
    ChannelControl::collective(channel_, [&](Watch& watch) { level_->barrier(read, watch); });
  }

  Channel& channel_;
  HostLevel* level_;
  const Storage& gradients_;
  int host_ = 0;
  std::vector<std::vector<std::size_t>> served_;  ///< By host: the ranks whose slices it sends.
  std::size_t rounds_ = 0;
  std::vector<Answer> answers_;  ///< By bucket.
  BucketPart part_;
  std::vector<View> views_;
};

}  // namespace gradsync::detail
