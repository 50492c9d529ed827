#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/backend/detail/local/barrier.hpp"
#include "gradsync/backend/detail/local/peer_collectives.hpp"
#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail {

/// One allocation of each rank of a host, by seat, as this process maps them.
using Mappings = std::vector<Buffer>;

/// What a rank is about to do, in a form that ranks can compare.
struct CallSignature {
  std::uint64_t call = 0;   ///< The operation, and the sizes of its views.
  std::uint64_t place = 0;  ///< Where in shared memory the views lie, or 0 if one does not.
};

/// The processes of one host: their barrier, and the memory that they map from each other.
class HostTeam {
 public:
  /// The size of the zeroed memory that all of a team must map.
  static std::size_t board_bytes(std::size_t seats) noexcept {
    return sizeof(MeetingRoom) + (seats * (sizeof(MeetingSeat) + sizeof(Desk)));
  }

  HostTeam(Buffer board, std::size_t seats, int seat)
      : board_(std::move(board)),
        seat_(static_cast<std::size_t>(seat)),
        direct_(seat, static_cast<int>(seats)) {
    auto* room = static_cast<MeetingRoom*>(board_.get());
    auto* first_seat = reinterpret_cast<MeetingSeat*>(room + 1);
    meeting_ = Meeting(*room, {first_seat, seats}, seat);
    desks_ = {reinterpret_cast<Desk*>(first_seat + seats), seats};
  }
  HostTeam(const HostTeam&) = delete;
  HostTeam& operator=(const HostTeam&) = delete;

  /// A gradient that outlives its reducer need not keep the peers' gradients too.
  ~HostTeam() {
    for (const Segment& segment : segments_) {
      if (const auto mappings = segment.mappings.lock()) *mappings = {(*mappings)[seat_]};
    }
  }

  [[nodiscard]] Meeting& meeting() noexcept { return meeting_; }
  [[nodiscard]] Direct& direct() noexcept { return direct_; }

  /// Returns this rank's part. The peers' parts stay mapped for as long as it lives.
  Buffer adopt(Mappings mappings, std::size_t bytes) {
    std::erase_if(segments_, [](const Segment& segment) { return segment.mappings.expired(); });
    const auto shared = std::make_shared<Mappings>(std::move(mappings));
    void* own = (*shared)[seat_].get();
    segments_.push_back(
        {shared, shared.get(), reinterpret_cast<std::uintptr_t>(own), bytes, ++adopted_});
    return {shared, own};
  }

  [[nodiscard]] CallSignature sign(std::uint64_t operation, std::span<const View> views) const {
    Hash call;
    Hash place;
    bool shared = true;
    for (const View& view : views) {
      call.add(view.count).add(static_cast<std::uint64_t>(view.dtype));
      if (view.count == 0) continue;
      if (const Segment* segment = find(view)) {
        place.add(segment->id).add(segment->offset(view));
      } else {
        shared = false;
      }
    }
    return {call.add(operation).value(), shared ? place.value() | 1U : 0};
  }

  /// A barrier that also compares the ranks' calls. Returns whether all of them have their views in
  /// the same place of shared memory.
  bool agree(CallSignature mine, Watch& watch) {
    // A rank may write its next signature while a peer still reads this one, but not the one after.
    const std::size_t turn = agreements_++ % 2;
    desks_[seat_].signatures[turn] = mine;
    meeting_.barrier(watch);
    bool shared = mine.place != 0;
    for (const Desk& desk : desks_) {
      if (desk.signatures[turn].call != mine.call) throw_different_calls();
      shared = shared && desk.signatures[turn].place == mine.place;
    }
    return shared;
  }

  [[noreturn]] static void throw_different_calls() {
    throw MismatchError(
        "the ranks are in different collectives. Check that every rank makes the same collective "
        "calls, and finishes the same number of steps");
  }

  /// For `Direct`, once the ranks agree on the place of `views`.
  [[nodiscard]] auto peers_of(std::span<const View> views) const noexcept {
    return [this, views](int seat, std::size_t index) -> void* {
      const Segment* segment = find(views[index]);
      if (segment == nullptr) return views[index].data;  // it is empty
      void* base = (*segment->peers)[static_cast<std::size_t>(seat)].get();
      return static_cast<std::byte*>(base) + segment->offset(views[index]);
    };
  }

  void combine_bits(std::span<std::uint64_t> words, Watch& watch) {
    auto& tray = desks_[seat_].tray;
    for (std::size_t first = 0; first < words.size(); first += tray.size()) {
      const auto part = words.subspan(first, std::min(tray.size(), words.size() - first));
      std::memcpy(tray.data(), part.data(), part.size_bytes());
      agree({words.size(), 0}, watch);
      direct_.combine_bits(
          [&](int seat, std::size_t) { return desks_[static_cast<std::size_t>(seat)].tray.data(); },
          View(tray.data(), part.size(), DType::i64));
      meeting_.barrier(watch);
      std::memcpy(part.data(), tray.data(), part.size_bytes());
    }
  }

 private:
  /// What one rank shows to the others.
  struct alignas(64) Desk {
    std::array<CallSignature, 2> signatures;
    alignas(64) std::array<std::uint64_t, 8192> tray;
  };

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

  Buffer board_;
  std::size_t seat_;
  Meeting meeting_;
  Direct direct_;
  std::span<Desk> desks_;
  std::vector<Segment> segments_;
  std::uint64_t adopted_ = 0;
  std::size_t agreements_ = 0;
};

}  // namespace gradsync::detail
