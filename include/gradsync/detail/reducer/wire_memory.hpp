#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/gradient_norm.hpp"
#include "gradsync/detail/reducer/storage.hpp"
#include "gradsync/detail/reducer/wire_states.hpp"

namespace gradsync::detail {

/// What a wire carries from step to step: residuals and state. A step writes beside them, and what
/// it wrote is committed only for the used parameters of a step that was reduced and finite.
class WireMemory {
 public:
  /// Collective. It borrows the wire.
  WireMemory(const Model& model, Channel& channel, wire::Any& wire)
      : model_(model), channel_(channel), wire_(wire), states_(model, channel, wire) {
    if (wire.traits().error_feedback) {
      residuals_.emplace(model, channel, Storage::Use::residuals);
      next_residuals_.emplace(model, channel, Storage::Use::residuals);
    }
    if (any()) written_.resize(model.size());
  }

  [[nodiscard]] bool any() const noexcept { return residuals_ || states_.any(); }
  [[nodiscard]] const std::optional<Storage>& residuals() const noexcept { return residuals_; }
  [[nodiscard]] WireStates& states() noexcept { return states_; }
  [[nodiscard]] const WireStates& states() const noexcept { return states_; }

  /// Collective, for a new plan of the parameters in `live`. See `Storage::provide`. A frozen
  /// parameter keeps its state, and loses its residual.
  void provide(const Plan& plan, const std::vector<ParamId>& live, bool compact) {
    states_.provide(live);
    if (!residuals_) return;
    residuals_->provide(plan, compact);
    next_residuals_->provide(plan, compact);
    transfers_.clear();
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (model_[id].frozen && residuals_->has(id))
        transfers_.push_back(zeroing(residuals_->view(id)));
    }
    if (!transfers_.empty()) channel_.device().transfer(transfers_, channel_.stream());
  }

  /// For a caller that was given a view of a residual, and may keep it.
  void promise_addresses() noexcept { addresses_promised_ = true; }

  /// Where this step writes.
  View next_residual(const Piece& piece) noexcept {
    written_[piece.id].residual = true;
    return next_residuals_->view(piece);
  }
  View next_state(ParamId id) noexcept {
    if (states_.has(id)) written_[id].state = true;
    return states_.next(id);
  }

  /// Ends a step that was reduced. `commit` must come before the next exchange.
  void await_verdict(Bits used) noexcept {
    for (ParamId id = 0; id < written_.size(); ++id) {
      if (!used[id]) written_[id] = {};
    }
    undecided_ = any();
  }

  /// Ends a step that was not.
  void discard() noexcept { std::ranges::fill(written_, Written{}); }

  /// Takes what the last step wrote, if `norm` is finite. On the communication stream.
  void commit(GradientNorm& norm) {
    if (!std::exchange(undecided_, false)) return;
    wire_.accept(channel_.device(), channel_.stream(), norm.if_finite());
    const bool commit_on_host = states_.any_on_host() && norm.read().finite;
    const bool swaps = may_swap_residuals() && norm.read().finite;
    if (swaps) residuals_->swap(*next_residuals_);
    transfers_.clear();
    for (ParamId id = 0; id < written_.size(); ++id) {
      const Written written = std::exchange(written_[id], {});
      if (written.residual && !swaps)
        transfers_.push_back({residuals_->view(id), next_residuals_->view(id)});
      if (!written.state) continue;
      if (!states_.on_host(id)) {
        transfers_.push_back({states_.current(id), states_.next(id)});
      } else if (commit_on_host) {
        states_.swap(id);
      }
    }
    if (!transfers_.empty()) {
      channel_.device().transfer(transfers_, channel_.stream(), norm.if_finite());
    }
  }

 private:
  struct Written {
    bool residual = false;
    bool state = false;
  };

  /// A GPU's gate decides without the host, so it needs the copy.
  [[nodiscard]] bool may_swap_residuals() const noexcept {
    if (!residuals_ || addresses_promised_ || model_.memory() != Memory::host) return false;
    for (ParamId id = 0; id < written_.size(); ++id) {
      if (residuals_->has(id) && !written_[id].residual) return false;
    }
    return true;
  }

  const Model& model_;
  Channel& channel_;
  wire::Any& wire_;
  WireStates states_;
  std::optional<Storage> residuals_;
  std::optional<Storage> next_residuals_;
  std::vector<Written> written_;  ///< By id, since the last commit.
  bool undecided_ = false;
  bool addresses_promised_ = false;
  std::vector<Transfer> transfers_;
};

}  // namespace gradsync::detail
