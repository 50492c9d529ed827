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
  /// A staging area stays in the cache between its writer and its readers.
  static constexpr std::size_t area_bytes = std::size_t{128} << 10U;

  /// The size of the zeroed memory that holds the barrier, the mailboxes and the attendance.
  static std::size_t control_bytes(std::size_t local_ranks) noexcept {
    return sizeof(BarrierState) + (local_ranks * (sizeof(BarrierRankState) + sizeof(Mailbox))) +
           Attendance::bytes(local_ranks);
  }

  /// `ranks` are those of this host, ascending.
  HostGroup(Buffer control, std::span<const int> ranks, int local_rank, PeerProcesses processes)
      : control_(std::move(control)),
        local_rank_(static_cast<std::size_t>(local_rank)),
        collectives_(local_rank, static_cast<int>(ranks.size())) {
    const std::size_t local_ranks = ranks.size();
    auto* state = static_cast<BarrierState*>(control_.get());
    auto* first_rank = reinterpret_cast<BarrierRankState*>(state + 1);
    barrier_ = Barrier(*state, {first_rank, local_ranks}, local_rank);
    mailboxes_ = {reinterpret_cast<Mailbox*>(first_rank + local_ranks), local_ranks};
    attendance_.emplace(mailboxes_.data() + local_ranks, barrier_, ranks, local_rank_,
                        std::move(processes));
    cpu_set_t& cores = mailboxes_[local_rank_].cores;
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
  [[nodiscard]] int size() const noexcept { return static_cast<int>(mailboxes_.size()); }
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
    const std::size_t turn = agreements_++ % 2;
    mailboxes_[local_rank_].signatures[turn] = mine;
    barrier_.wait(watch);
    if (agreements_ == 1) barrier_.set_core_for_each_rank(has_core_for_each_rank());
    bool shared = mine.location != 0;
    for (const Mailbox& mailbox : mailboxes_) {
      if (mailbox.signatures[turn].call != mine.call) throw_different_collectives();
      shared = shared && mailbox.signatures[turn].location == mine.location;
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

  /// The staging area that this rank may write before its next `agree`.
  [[nodiscard]] std::byte* next_area() const noexcept {
    return mailboxes_[local_rank_].areas[agreements_ % 2].data();
  }
  /// The area that a rank wrote before the last `agree`. It stays as it is until the next.
  [[nodiscard]] std::byte* area(int local_rank) const noexcept {
    return mailboxes_[static_cast<std::size_t>(local_rank)].areas[(agreements_ + 1) % 2].data();
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    constexpr std::size_t most = area_bytes / sizeof(std::uint64_t);
    constexpr std::size_t most_combined_alone = 4096;
    for (std::size_t first = 0; first < words.size(); first += most) {
      const auto part = words.subspan(first, std::min(most, words.size() - first));
      std::memcpy(next_area(), part.data(), part.size_bytes());
      agree({words.size(), 0}, watch);
      if (part.size() * mailboxes_.size() <= most_combined_alone) {
        for (int r = 0; r < size(); ++r) {
          const auto* theirs = reinterpret_cast<const std::uint64_t*>(area(r));
          for (std::size_t i = 0; i < part.size(); ++i) part[i] |= theirs[i];
        }
        continue;
      }
      collectives_.combine_bits([&](int r, std::size_t) -> void* { return area(r); },
                                View(area(local_rank()), part.size(), DType::i64));
      barrier_.wait(watch);
      std::memcpy(part.data(), area(local_rank()), part.size_bytes());
    }
  }

 private:
  /// What one rank shows to the others. It has two of each and takes them in turn: a peer may still
  /// read the last when this rank writes the next, but not when it writes the one after.
  struct alignas(64) Mailbox {
    std::array<CallSignature, 2> signatures;
    cpu_set_t cores;
    alignas(64) std::array<std::array<std::byte, area_bytes>, 2> areas;
  };

  /// Whether the ranks may run on as many cores as they are. It needs a barrier before it.
  [[nodiscard]] bool has_core_for_each_rank() const noexcept {
    cpu_set_t all{};
    for (const Mailbox& mailbox : mailboxes_) CPU_OR(&all, &all, &mailbox.cores);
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
  std::span<Mailbox> mailboxes_;
  std::optional<Attendance> attendance_;
  std::vector<Segment> segments_;
  std::uint64_t adopted_ = 0;
  std::size_t agreements_ = 0;
};

}  // namespace gradsync::detail
