#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "gradsync/detail/reducer/deferred_copies.hpp"
#include "gradsync/detail/reducer/lease.hpp"

namespace gradsync::detail {

/// The state of each parameter's gradient on this rank, and the memory that a contribution goes to:
/// the gradient's own, or a side buffer once its bucket has left.
///
/// The caller holds the reducer's lock. The communication thread reads only parameters whose bucket
/// has left, and whose `source` therefore no longer changes.
class LocalGradients {
 public:
  /// What the gradient's own memory holds, or will once a deferred copy has run.
  enum class Content : std::uint8_t {
    empty,
    fresh,    ///< Contributions of this step alone.
    carried,  ///< The result of an earlier step that was not cleared, and perhaps more.
  };
  enum class Stage : std::uint8_t {
    open,
    launched,  ///< Its bucket has left, or it is frozen and has none.
    late,      ///< It has got a contribution since, which is in the side buffer.
  };
  /// A stable place is gradient memory that the caller's kernels add to without telling us.
  enum class Place : std::uint8_t {
    none,            ///< The memory is not one.
    open,            ///< Kernels may still add to it.
    declared_final,  ///< The caller has said that none will in this step.
  };

  struct State {
    Content content = Content::empty;
    Stage stage = Stage::open;
    Place place = Place::none;
    std::thread::id writer{};        ///< The thread that holds a lease, if one does.
    std::optional<Stream> stream{};  ///< The last that has worked on it in this step.

    [[nodiscard]] bool filled() const noexcept { return content != Content::empty; }
    [[nodiscard]] bool launched() const noexcept { return stage != Stage::open; }
    [[nodiscard]] bool stable() const noexcept { return place != Place::none; }
    [[nodiscard]] bool leased() const noexcept { return writer != std::thread::id(); }
  };

  LocalGradients(const Model& model, const Storage& gradients, const Channel& channel,
                 StreamOrder& streams, DeferredCopies& deferred)
      : model_(model),
        gradients_(gradients),
        device_(channel.device()),
        communication_(channel.stream()),
        streams_(streams),
        deferred_(deferred),
        states_(model.size()),
        sides_(model.size()) {
    for (ParamId id = 0; id < model.size(); ++id) reset(id, false, model.placed_by_caller(id));
  }
  LocalGradients(const LocalGradients&) = delete;
  LocalGradients& operator=(const LocalGradients&) = delete;

  /// Hands the side buffers to the device, since queued work may still use them. They are freed
  /// with the device, after the schedule's destructor has waited for every stream.
  ~LocalGradients() {
    for (SideBuffer& side : sides_) {
      try {
        release(side);
      } catch (...) {  // a device that has failed runs nothing more
      }
    }
  }

  [[nodiscard]] const State& operator[](ParamId id) const noexcept { return states_[id]; }
  [[nodiscard]] std::size_t size() const noexcept { return states_.size(); }
  [[nodiscard]] bool any_carried() const noexcept { return carried_ > 0; }
  /// Whether the caller was promised fixed addresses in our memory, so that no gradient may move.
  [[nodiscard]] bool addresses_promised() const noexcept { return addresses_promised_; }
  void promise_addresses() noexcept { addresses_promised_ = true; }

  /// Orders `stream` after all earlier work on the parameter.
  void order_stream(ParamId id, Stream stream, bool between_steps = false) {
    if (between_steps) return streams_.hand_to(stream);
    if (!deferred_.possible()) return;
    State& state = states_[id];
    if (deferred_.has(id) && !state.launched()) deferred_.flush();
    streams_.use(stream);
    if (state.stream) streams_.order(*state.stream, stream);
    state.stream = stream;
  }

  /// Allocates the side buffer if a contribution would be late. If that throws, nothing has
  /// changed.
  void reserve(ParamId id, Stream stream) {
    if (!states_[id].launched() || sides_[id].memory) return;
    sides_[id].memory =
        device_.allocate_async(std::max<std::size_t>(model_.gradient_bytes(id), 1), stream);
  }

  /// After `reserve`.
  Lease begin_write(ParamId id, Stream stream) {
    order_stream(id, stream);
    State& state = states_[id];
    state.writer = std::this_thread::get_id();
    const bool late = state.launched();
    const bool is_first = late ? state.stage != Stage::late : !state.filled() && !state.stable();
    return {id, late ? side_view(id) : gradients_.view(id), stream, is_first, late};
  }

  void end_write(const Lease& lease, bool written) {
    State& state = states_[lease.id];
    state.writer = {};
    if (deferred_.possible()) streams_.use(lease.stream);
    if (written && lease.late) state.stage = Stage::late;
    if (written && !lease.late) fill(state);
  }

  [[nodiscard]] Owner memory_of(const Lease& lease) const noexcept {
    return lease.late ? sides_[lease.id].memory : gradients_.owner(lease.id);
  }

  /// Makes the gradient's memory a stable place, and returns it. `stream` has been ordered.
  View make_stable(ParamId id, Stream stream) {
    State& state = states_[id];
    if (!state.stable()) {
      if (!state.filled()) device_.transfer(zeroing(gradients_.view(id)), stream);
      state.place = Place::open;
      promise_addresses();
    }
    return gradients_.view(id);
  }

  void declare_final(ParamId id, Stream stream) {
    order_stream(id, stream);
    states_[id].place = Place::declared_final;
    fill(states_[id]);
  }

  /// Drops the gradients of the ids in `[first, last)`. `stream` has been ordered.
  void clear(ParamId first, ParamId last, Stream stream, bool zero_places) {
    zeroings_.clear();
    for (ParamId id = first; id < last; ++id) {
      State& state = states_[id];
      carried_ -= state.content == Content::carried ? 1 : 0;
      state.content = Content::empty;
      if (state.launched()) state.stage = Stage::launched;
      if (state.stable()) state.place = Place::open;
      if (zero_places && state.stable()) add_zeroing(id);
    }
    run_zeroings(stream);
  }

  /// Sends later contributions to the side buffers, and lets the communication stream read.
  void launch(const Bucket& bucket) {
    deferred_.claim(bucket);
    for (const Piece& piece : bucket) {
      if (!states_[piece.id].launched()) states_[piece.id].stage = Stage::launched;
    }
    streams_.catch_up();
  }

  /// What a parameter contributes to its launched bucket. Null data means zeros. A deferred copy
  /// that stays on its stream must have been queued.
  [[nodiscard]] ConstView source(const Piece& piece) const noexcept {
    if (deferred_.has(piece.id) && !deferred_.stays_on_its_stream(piece.id)) {
      return deferred_.source(piece.id).slice(piece.offset, piece.count);
    }
    const View own = gradients_.view(piece);
    return states_[piece.id].filled() || states_[piece.id].stable() ? own : zeroing(own).from;
  }

  /// What it contributes to the repair. Null data means zeros.
  [[nodiscard]] ConstView late_source(ParamId id) const noexcept {
    return states_[id].stage == Stage::late ? side_view(id) : zeroing(side_view(id)).from;
  }

  /// Ends the step, on the communication stream. `present(id)` says which have a gradient now, and
  /// `zeros(id)` which of those have a gradient of zeros.
  template <class Present, class Zeros>
  void end_step(Present present, Zeros zeros) {
    constexpr std::uint8_t steps_kept = 16;  // a late parameter is likely to be late again soon
    zeroings_.clear();
    for (ParamId id = 0; id < states_.size(); ++id) {
      const State& state = states_[id];
      SideBuffer& side = sides_[id];
      if (side.memory) side.idle_steps = state.stage == Stage::late ? 0 : side.idle_steps + 1;
      if (side.idle_steps == steps_kept) release(side);
      reset(id, present(id), state.stable());  // `state` is the next step's from here on
      if (state.filled() ? zeros(id) : state.stable() && !model_[id].frozen) add_zeroing(id);
    }
    run_zeroings(communication_);
    deferred_.discard(communication_);
    streams_.end_step();
  }

  /// Between steps: says which gradients the replay of a captured step leaves.
  void end_replay(const std::vector<bool>& filled) noexcept {
    for (ParamId id = 0; id < states_.size(); ++id) reset(id, filled[id], states_[id].stable());
  }

  /// Between steps, on the communication stream: drops all gradients, and learns anew which
  /// parameters are frozen.
  void start_over() {
    for (ParamId id = 0; id < states_.size(); ++id) reset(id, false, states_[id].stable());
    clear(0, states_.size(), communication_, true);
  }

 private:
  struct SideBuffer {
    Buffer memory;
    std::uint8_t idle_steps = 0;
  };

  static void fill(State& state) noexcept {
    if (!state.filled()) state.content = Content::fresh;
  }

  /// Gives a parameter the state in which a step finds it.
  void reset(ParamId id, bool has_result, bool stable) noexcept {
    carried_ -= states_[id].content == Content::carried ? 1 : 0;
    carried_ += has_result ? 1 : 0;
    states_[id] = {has_result ? Content::carried : Content::empty,
                   model_[id].frozen ? Stage::launched : Stage::open,
                   stable ? Place::open : Place::none};
  }

  [[nodiscard]] View side_view(ParamId id) const noexcept {
    return {sides_[id].memory.get(), model_.count(id), model_.accumulation()[id], model_.memory()};
  }

  void release(SideBuffer& side) {
    Owner memory = std::exchange(side, {}).memory;
    if (memory) device_.hold({&memory, 1}, communication_);
  }

  void add_zeroing(ParamId id) {
    if (gradients_.has(id)) zeroings_.push_back(zeroing(gradients_.view(id)));
  }

  void run_zeroings(Stream stream) {
    if (!zeroings_.empty()) device_.transfer(zeroings_, stream);
  }

  const Model& model_;
  const Storage& gradients_;
  Device& device_;
  Stream communication_;
  StreamOrder& streams_;
  DeferredCopies& deferred_;
  std::vector<State> states_;
  std::vector<SideBuffer> sides_;
  std::vector<Transfer> zeroings_;
  std::size_t carried_ = 0;
  bool addresses_promised_ = false;
};

}  // namespace gradsync::detail
