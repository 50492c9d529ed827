#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/local/barrier.hpp"
#include "gradsync/backend/detail/local/peer_collectives.hpp"
#include "gradsync/backend/detail/shm/attendance.hpp"
#include "gradsync/backend/detail/shm/staging_areas.hpp"
#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail {

/// One allocation of each rank of a host, by local rank, as this process maps them.
using Mappings = std::vector<Buffer>;

/// What a rank is about to do, in a form that ranks can compare.
struct CallSignature {
  std::uint64_t call = 0;      ///< The operation, and the sizes of its views.
  std::uint64_t location = 0;  ///< Where in shared memory the views lie, or 0 if one does not.
};

/// The processes of one host: their barrier, and the memory that they map from each other.
class HostGroup {
 public:
  /// The size of the zeroed memory that the ranks share: the barrier, their sets of cores, the
  /// attendance and the staging areas.
  static std::size_t control_bytes(std::size_t local_ranks) noexcept {
    return sizeof(BarrierState) + (local_ranks * (sizeof(BarrierRankState) + sizeof(cpu_set_t))) +
           Attendance::bytes(local_ranks) + staging_bytes(local_ranks);
  }

  /// A staging area for data stays in the cache between its writer and its readers.
  static constexpr std::size_t data_area_bytes = std::size_t{128} << 10U;
  static constexpr std::size_t word_area_bytes = std::size_t{4} << 10U;

  /// `ranks` are those of this host, ascending.
  HostGroup(Buffer control, std::span<const int> ranks, int local_rank, PeerProcesses processes)
      : control_(std::move(control)),
        local_rank_(static_cast<std::size_t>(local_rank)),
        collectives_(local_rank, static_cast<int>(ranks.size())) {
    const std::size_t local_ranks = ranks.size();
    auto* state = reinterpret_cast<BarrierState*>(staging() + staging_bytes(local_ranks));
    states_ = {reinterpret_cast<BarrierRankState*>(state + 1), local_ranks};
    barrier_ = Barrier(*state, states_, local_rank);
    cores_ = {reinterpret_cast<cpu_set_t*>(states_.data() + local_ranks), local_ranks};
    attendance_.emplace(cores_.data() + local_ranks, barrier_, ranks, local_rank_,
                        std::move(processes));
    cpu_set_t& cores = cores_[local_rank_];
    if (sched_getaffinity(0, sizeof(cores), &cores) != 0) std::memset(&cores, 0xff, sizeof(cores));
  }
  HostGroup(const HostGroup&) = delete;
  HostGroup& operator=(const HostGroup&) = delete;

  /// A gradient that outlives its reducer need not keep the peers' gradients too.
  ~HostGroup() {
    for (const Segment& segment : segments_) {
      if (const auto mappings = segment.mappings.lock()) *mappings = {(*mappings)[local_rank_]};
    }
  }

  [[nodiscard]] int local_rank() const noexcept { return static_cast<int>(local_rank_); }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(states_.size()); }
  [[nodiscard]] Barrier& barrier() noexcept { return barrier_; }
  [[nodiscard]] Attendance& attendance() noexcept { return *attendance_; }
  [[nodiscard]] PeerCollectives& collectives() noexcept { return collectives_; }

  /// Returns this rank's part. The peers' parts stay mapped for as long as it lives.
  Buffer adopt(Mappings mappings, std::size_t bytes) {
    std::erase_if(segments_, [](const Segment& segment) { return segment.mappings.expired(); });
    const auto shared = std::make_shared<Mappings>(std::move(mappings));
    void* own = (*shared)[local_rank_].get();
    segments_.push_back(
        {shared, shared.get(), reinterpret_cast<std::uintptr_t>(own), bytes, ++adopted_});
    return {shared, own};
  }

  [[nodiscard]] CallSignature sign(std::uint64_t operation, std::span<const View> views,
                                   Bounds bounds = {}) const {
    Hash call;
    for (const std::size_t bound : bounds) call.add(bound);
    Hash location;
    bool shared = true;
    for (const View& view : views) {
      call.add(view.count).add(static_cast<std::uint64_t>(view.dtype));
      if (view.count == 0) continue;
      if (const Segment* segment = find(view)) {
        location.add(segment->id).add(segment->offset(view));
      } else {
        shared = false;
      }
    }
    return {call.add(operation).value(), shared ? location.value() | 1U : 0};
  }

  /// A barrier that also compares the ranks' calls. Returns whether all of them have their views in
  /// the same location of shared memory.
  bool agree(CallSignature mine, Watch& watch) {
    // A rank may write its next signature while a peer still reads this one, but not the one after.
    const std::size_t turn = agreements_++ % 2;
    states_[local_rank_].messages[turn] = {mine.call, mine.location};
    barrier_.wait(watch);
    if (agreements_ == 1) barrier_.set_core_for_each_rank(has_core_for_each_rank());
    bool shared = mine.location != 0;
    for (std::size_t r = 0; r < states_.size(); ++r) {
      if (r == local_rank_) continue;
      const auto [call, location] = states_[r].messages[turn];
      if (call != mine.call) throw_different_collectives();
      shared = shared && location == mine.location;
    }
    return shared;
  }

  /// For `PeerCollectives`, once the ranks agree on the location of `views`.
  [[nodiscard]] auto peers_of(std::span<const View> views) const noexcept {
    return [this, views](int local_rank, std::size_t index) -> void* {
      const Segment* segment = find(views[index]);
      if (segment == nullptr) return views[index].data;  // it is empty
      void* base = (*segment->peers)[static_cast<std::size_t>(local_rank)].get();
      return static_cast<std::byte*>(base) + segment->offset(views[index]);
    };
  }

  /// For the one `StagedCollectives` of this group.
  [[nodiscard]] StagingAreas data_areas() const noexcept {
    return {staging(), data_area_bytes, local_rank(), size()};
  }
  [[nodiscard]] StagingAreas word_areas() const noexcept {
    return {staging() + StagingAreas::total_bytes(data_area_bytes, states_.size()), word_area_bytes,
            local_rank(), size()};
  }

 private:
  static std::size_t staging_bytes(std::size_t local_ranks) noexcept {
    return StagingAreas::total_bytes(data_area_bytes + word_area_bytes, local_ranks);
  }
  [[nodiscard]] std::byte* staging() const noexcept {
    return static_cast<std::byte*>(control_.get());
  }

  /// Whether the ranks may run on as many cores as they are. It needs a barrier before it.
  [[nodiscard]] bool has_core_for_each_rank() const noexcept {
    cpu_set_t all{};
    for (const cpu_set_t& cores : cores_) CPU_OR(&all, &all, &cores);
    return CPU_COUNT(&all) >= size();
  }

  struct Segment {
    std::weak_ptr<Mappings> mappings;
    const Mappings* peers;  // valid while a collective has a view of this segment
    std::uintptr_t address;
    std::size_t bytes;
    std::uint64_t id;

    [[nodiscard]] std::size_t offset(View view) const noexcept {
      return reinterpret_cast<std::uintptr_t>(view.data) - address;
    }
  };

  [[nodiscard]] const Segment* find(View view) const noexcept {
    for (const Segment& segment : segments_) {
      const std::size_t offset = segment.offset(view);
      if (offset < segment.bytes && view.bytes() <= segment.bytes - offset &&
          !segment.mappings.expired()) {
        return &segment;
      }
    }
    return nullptr;
  }

  Buffer control_;
  std::size_t local_rank_;
  Barrier barrier_;
  PeerCollectives collectives_;
  std::span<BarrierRankState> states_;
  std::span<cpu_set_t> cores_;
  std::optional<Attendance> attendance_;
  std::vector<Segment> segments_;
  std::uint64_t adopted_ = 0;
  std::size_t agreements_ = 0;
};

}  // namespace gradsync::detail
