#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/detail/reducer/deferred_copies.hpp"

namespace gradsync::detail {

/// The right to write one contribution.
struct Lease {
  ParamId id = 0;
  View view;
  Stream stream;
  bool overwrite = false;
  bool late = false;
  std::uint64_t step = 0;
  Owner memory{};
};

/// Where this rank's contributions are: in a parameter's gradient memory, in its side buffer, or
/// still with the caller. The caller holds the reducer's lock. The communication thread reads only
/// parameters that are closed, whose `source` no longer changes.
class Intake {
 public:
  struct Cell {
    bool filled = false;   ///< The gradient memory, or a hand-over, holds a gradient.
    bool carried = false;  ///< That gradient is from an earlier step.
    bool closed = false;   ///< Its bucket has left, or it is frozen and has none.
    bool side_filled = false;
    bool stable = false;
    bool final = false;
    bool wants_frozen = false;
    bool writing = false;
    bool touched = false;  ///< `stream` has worked on it in this step.
    Stream stream;
    std::thread::id writer;
  };

  Intake(const Model& model, const Storage& gradients, Channel& channel)
      : model_(model),
        gradients_(gradients),
        device_(channel.device()),
        communication_(channel.stream()),
        streams_(device_, communication_),
        hand_overs_(model, gradients, device_, streams_),
        cells_(model.size()),
        sides_(model.size()) {
    for (ParamId id = 0; id < model.size(); ++id) {
      cells_[id].stable = model[id].gradient != nullptr;
      cells_[id].closed = cells_[id].wants_frozen = model[id].frozen;
    }
  }

  Intake(const Intake&) = delete;
  Intake& operator=(const Intake&) = delete;

  /// Queued work may still use the side buffers. The device keeps them until it is destroyed, and
  /// freeing the schedule's memory has waited for all its streams by then.
  ~Intake() {
    for (Side& side : sides_) {
      try {
        drop(side);
      } catch (...) {  // a device that has failed runs nothing more
      }
    }
  }

  [[nodiscard]] Cell& operator[](ParamId id) noexcept { return cells_[id]; }
  [[nodiscard]] const Cell& operator[](ParamId id) const noexcept { return cells_[id]; }
  [[nodiscard]] StreamOrder& streams() noexcept { return streams_; }
  [[nodiscard]] HandOvers& hand_overs() noexcept { return hand_overs_; }
  /// How many gradients of an earlier step were not cleared.
  [[nodiscard]] std::size_t carried() const noexcept { return carried_; }
  /// Whether the caller was promised a fixed address in our memory.
  [[nodiscard]] bool has_places() const noexcept { return has_places_; }
  void promise_addresses() noexcept { has_places_ = true; }

  /// Orders `stream` after all earlier work on the parameter in this step.
  void touch(ParamId id, Stream stream) {
    if (!hand_overs_.possible()) return;
    Cell& cell = cells_[id];
    if (hand_overs_.has(id) && !cell.closed) hand_overs_.flush();
    streams_.use(stream);
    if (cell.touched) streams_.order(cell.stream, stream);
    cell.touched = true;
    cell.stream = stream;
  }

  /// Gives a closed parameter its side buffer. If that throws, nothing has changed.
  void reserve(ParamId id, Stream stream) {
    if (!cells_[id].closed || sides_[id].memory) return;
    sides_[id].memory =
        device_.allocate_async(std::max<std::size_t>(model_.gradient_bytes(id), 1), stream);
  }

  /// After `reserve`.
  Lease begin_write(ParamId id, Stream stream) {
    touch(id, stream);
    Cell& cell = cells_[id];
    cell.writing = true;
    cell.writer = std::this_thread::get_id();
    if (cell.closed) return {id, side_view(id), stream, !cell.side_filled, true};
    return {id, gradients_.view(id), stream, !cell.filled && !cell.stable, false};
  }

  void end_write(const Lease& lease, bool written) {
    Cell& cell = cells_[lease.id];
    cell.writing = false;
    if (hand_overs_.possible()) streams_.use(lease.stream);
    if (written) (lease.late ? cell.side_filled : cell.filled) = true;
  }

  [[nodiscard]] Owner memory_of(const Lease& lease) const noexcept {
    return lease.late ? sides_[lease.id].memory : gradients_.owner(lease.id);
  }

  /// Makes the gradient memory a stable place. `stream` has been ordered.
  void make_stable(ParamId id, Stream stream) {
    if (!cells_[id].filled) device_.transfer(zeroing(gradients_.view(id)), stream);
    cells_[id].stable = has_places_ = true;
  }

  /// Drops the gradients of the ids in `[first, last)`. `stream` has been ordered.
  void clear(ParamId first, ParamId last, Stream stream, bool zero_places) {
    zeroings_.clear();
    for (ParamId id = first; id < last; ++id) {
      Cell& cell = cells_[id];
      carried_ -= cell.carried ? 1 : 0;
      cell.filled = cell.carried = cell.side_filled = cell.final = false;
      if (zero_places && cell.stable && gradients_.has(id)) add_zeroing(id);
    }
    if (!zeroings_.empty()) device_.transfer(zeroings_, stream);
  }

  /// Between steps: says which gradients the replay of a captured step leaves.
  void assume_filled(const std::vector<bool>& filled) noexcept {
    carried_ = 0;
    for (ParamId id = 0; id < cells_.size(); ++id) {
      cells_[id].filled = cells_[id].carried = filled[id];
      carried_ += filled[id] ? 1 : 0;
    }
  }

  /// Sends later contributions to the side buffers, and lets the communication stream read.
  void close(const Bucket& bucket) {
    hand_overs_.claim(bucket);
    for (const Piece& piece : bucket) cells_[piece.id].closed = true;
    streams_.catch_up();
  }

  /// What a closed parameter contributes to its bucket. Null data means zeros. A hand-over that
  /// stays on its stream must have been copied.
  [[nodiscard]] ConstView source(const Piece& piece) const noexcept {
    if (hand_overs_.has(piece.id) && !hand_overs_.stays_on_its_stream(piece.id)) {
      return hand_overs_.source(piece.id).slice(piece.offset, piece.count);
    }
    const View own = gradients_.view(piece);
    return cells_[piece.id].filled || cells_[piece.id].stable ? own : zeroing(own).from;
  }

  /// What it contributes to the repair. Null data means zeros.
  [[nodiscard]] ConstView late_source(ParamId id) const noexcept {
    return cells_[id].side_filled ? side_view(id) : zeroing(side_view(id)).from;
  }

  /// Ends the step, on the communication stream. `present(id)` says which have a gradient now, and
  /// `zeros(id)` which of those have a gradient of zeros.
  template <class Present, class Zeros>
  void end_step(Present present, Zeros zeros) {
    constexpr std::uint8_t steps_kept = 16;  // a parameter that was late once often is again
    zeroings_.clear();
    carried_ = 0;
    for (ParamId id = 0; id < cells_.size(); ++id) {
      Cell& cell = cells_[id];
      Side& side = sides_[id];
      if (side.memory) side.idle = cell.side_filled ? 0 : side.idle + 1;
      if (side.idle == steps_kept) drop(side);
      cell.filled = cell.carried = present(id);
      cell.closed = model_[id].frozen;
      cell.side_filled = cell.final = cell.writing = cell.touched = false;
      carried_ += cell.carried ? 1 : 0;
      const bool zero = cell.filled ? zeros(id) : cell.stable && !cell.closed;
      if (zero && gradients_.has(id)) add_zeroing(id);
    }
    if (!zeroings_.empty()) device_.transfer(zeroings_, communication_);
    hand_overs_.discard(communication_);
    streams_.end_step();
  }

 private:
  struct Side {
    Buffer memory;
    std::uint8_t idle = 0;
  };

  [[nodiscard]] View side_view(ParamId id) const noexcept {
    return {sides_[id].memory.get(), model_.count(id), model_.accumulation()[id], model_.memory()};
  }

  void drop(Side& side) {
    Owner memory = std::exchange(side, {}).memory;
    if (memory) device_.hold({&memory, 1}, communication_);
  }

  void add_zeroing(ParamId id) { zeroings_.push_back(zeroing(gradients_.view(id))); }

  const Model& model_;
  const Storage& gradients_;
  Device& device_;
  Stream communication_;
  StreamOrder streams_;
  HandOvers hand_overs_;
  std::vector<Cell> cells_;
  std::vector<Side> sides_;
  std::vector<Transfer> zeroings_;
  std::size_t carried_ = 0;
  bool has_places_ = false;
};

}  // namespace gradsync::detail
