#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "gradsync/backend/detail/mpi/connection.hpp"
#include "gradsync/backend/detail/mpi/view_sequence.hpp"
#include "gradsync/device/host/device.hpp"

namespace gradsync::detail {

/// The messages that are in flight, and the fixed scratch behind them.
///
/// MPI is only ever given scratch or memory from `allocate`, both of which outlive a failure. All
/// other memory passes through scratch a chunk at a time, so its owner may free it at any time
/// after a call has thrown.
class MpiWindow {
 public:
  /// Rounds by which each stage of a pipeline runs ahead of the next.
  static constexpr std::size_t lead = 1;
  static constexpr std::size_t depth = (2 * lead) + 1;
  /// The most that a round receives. With many ranks, chunks shrink to fit.
  static constexpr std::size_t round_bytes = std::size_t{2} << 20U;

  /// One round's share of the window.
  struct Round {
    /// Received bytes that have yet to be copied out of scratch.
    struct StagedRange {
      ByteRange range;
      const std::byte* from;
    };

    std::byte* in = nullptr;
    std::byte* out = nullptr;
    MpiRequests requests;
    std::vector<StagedRange> staged;
  };

  MpiWindow(MpiConnection& connection, std::size_t chunk_bytes)
      : connection_(connection), chunk_bytes_(chunk_bytes) {
    const auto ranks = static_cast<std::size_t>(connection.size());
    const std::size_t area = std::max(chunk_bytes, ranks * chunk_among(ranks));
    scratch_ = host_device().allocate(2 * depth * area);
    auto* next = static_cast<std::byte*>(scratch_.get());
    for (Round& round : rounds_) {
      round.in = next;
      round.out = next + area;
      next += 2 * area;
      round.requests.reserve(2 * ranks);
      round.staged.reserve(ranks);
    }
  }

  /// The size of a message in a round that has only one each way.
  [[nodiscard]] std::size_t chunk_bytes() const noexcept { return chunk_bytes_; }

  /// The size of a message in a round that has one for each of `ranks`: a multiple of 64.
  [[nodiscard]] std::size_t chunk_among(std::size_t ranks) const noexcept {
    const auto all = static_cast<std::size_t>(connection_.size());
    const auto fitting = [&](std::size_t n) {
      return std::clamp<std::size_t>(round_bytes / n / 64 * 64, 64, chunk_bytes_);
    };
    return std::min(fitting(ranks), all * fitting(all) / ranks / 64 * 64);
  }

  Buffer allocate(std::size_t bytes) {
    std::erase_if(blocks_, [](const Block& block) { return block.memory.expired(); });
    Buffer memory = host_device().allocate(bytes);
    blocks_.push_back({memory, reinterpret_cast<std::uintptr_t>(memory.get()), bytes});
    return memory;
  }

  /// The range's own address if MPI may have it, or else null.
  [[nodiscard]] std::byte* lend(ViewSequence& sequence, ByteRange range) const noexcept {
    std::byte* data = sequence.find(range);
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    const bool ours = std::any_of(blocks_.begin(), blocks_.end(), [&](const Block& block) {
      return address >= block.address && address + range.size() <= block.address + block.bytes &&
             !block.memory.expired();
    });
    return ours ? data : nullptr;
  }

  /// The range in memory that MPI may have: where it is, or else a copy in `stage`.
  std::byte* present(ViewSequence& sequence, ByteRange range, std::byte* stage) const noexcept {
    if (std::byte* data = lend(sequence, range)) return data;
    sequence.read(range, stage);
    return stage;
  }

  /// Receives a range, through `stage` if need be. `complete` copies it out of there.
  void receive(Round& round, ViewSequence& sequence, ByteRange range, std::byte* stage, int peer,
               MpiConnection::Tag tag) {
    std::byte* data = lend(sequence, range);
    if (data == nullptr) round.staged.push_back({range, stage});
    connection_.receive(data == nullptr ? stage : data, range.size(), peer, tag, round.requests);
  }

  /// Waits for a round's messages, and copies those that were staged into `target`.
  void complete(Round& round, ViewSequence& target, Watch& watch) {
    connection_.wait(round.requests, watch);
    for (const auto& [range, from] : round.staged) target.write(range, from);
    round.staged.clear();
  }

  /// Runs `count` rounds of up to two exchanges each: `first(round, index)` posts one, and when
  /// that is complete, `second(round, index)` may post another.
  template <class First, class Second>
  void pipeline(std::size_t count, ViewSequence& target, Watch& watch, First first, Second second) {
    const auto round = [&](std::size_t index) -> Round& { return rounds_[index % depth]; };
    for (std::size_t i = 0; i < count + (2 * lead); ++i) {
      if (i < count) first(round(i), i);
      if (i >= lead && i - lead < count) {
        complete(round(i - lead), target, watch);
        second(round(i - lead), i - lead);
      }
      if (i >= 2 * lead) complete(round(i - (2 * lead)), target, watch);
    }
  }

  /// For an exchange that is not pipelined.
  Round& only_round() noexcept { return rounds_[0]; }

  /// After a failure: keeps whatever pending requests may point to. One that a peer has matched
  /// cannot be cancelled, and advances inside any later MPI call.
  void abandon() {
    const auto idle = [](const Round& round) { return round.requests.empty(); };
    if (std::all_of(rounds_.begin(), rounds_.end(), idle)) return;
    keep_for_good(scratch_);
    for (const Block& block : blocks_) keep_for_good(block.memory.lock());
  }

 private:
  struct Block {
    std::weak_ptr<void> memory;
    std::uintptr_t address;
    std::size_t bytes;
  };

  MpiConnection& connection_;
  std::size_t chunk_bytes_;
  Buffer scratch_;
  std::array<Round, depth> rounds_;
  std::vector<Block> blocks_;
};

}  // namespace gradsync::detail
