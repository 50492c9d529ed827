#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <utility>
#include <vector>

#include "gradsync/core/report.hpp"
#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/device/element.hpp"

namespace gradsync::detail {

/// The passes over a step's reduced gradients, dense or sparse: the last scale, the norm and
/// clipping. All run on the communication stream, and only `read` makes the host wait.
class GradientNorm {
 public:
  /// Appends this rank's gradients.
  using List = std::function<void(std::vector<View>&)>;

  /// Collective. If `sharded`, each rank lists other elements.
  GradientNorm(Channel& channel, bool sharded, List list)
      : channel_(channel), sharded_(sharded), list_(std::move(list)) {
    run_or_throw_on_all(channel, [&] { squared_ = channel.device().allocate(sizeof(double)); });
  }

  /// Ends a step that was reduced, and multiplies its gradients by `factor`. With `measure`, the
  /// same pass yields the norm.
  void finish(double factor, bool measure) {
    begin_result(State::unmeasured);
    if (measure) {
      measure_scaled(factor);
    } else if (factor != 1) {
      scale(factor, {});
    }
  }

  /// Collective, on the host: ends a step whose squared norm is the sum of the ranks' shares.
  void finish_with_share(double share) {
    begin_result(State::measured);
    *address() = share;
    const View total = view();
    channel_.all_reduce({&total, 1}, 1);
  }

  /// Ends a step that left no gradients.
  void drop(Outcome outcome) noexcept {
    const bool failed = outcome == Outcome::abandoned || outcome == Outcome::rejected;
    begin_result(failed ? State::void_step : State::empty_step);
  }

  /// For gradients that the replay of a captured step has written.
  void end_replay(bool has_result, bool measured) noexcept {
    begin_result(measured ? State::measured : State::unmeasured);
    has_result_ = has_result;
  }

  /// Whether a step has ended, and no gradient was cleared since.
  [[nodiscard]] bool has_result() const noexcept { return has_result_; }
  void forget_result() noexcept { has_result_ = false; }
  void require_result(const char* call) const {
    if (!has_result_) throw UsageError(cat(call, " must come after finish and before clear."));
  }

  /// Counts the steps that have ended.
  [[nodiscard]] std::uint64_t serial() const noexcept { return serial_; }
  [[nodiscard]] bool clipped() const noexcept { return clipped_; }
  [[nodiscard]] bool measured() const noexcept { return state_ >= State::measured; }
  /// Whether the norm is that of a group of reducers.
  [[nodiscard]] bool shared() const noexcept { return state_ == State::shared; }
  void mark_shared() noexcept { state_ = State::shared; }

  [[nodiscard]] const Channel& channel() const noexcept { return channel_; }
  /// Open if the norm that was last measured is finite.
  [[nodiscard]] Gate if_finite() const noexcept { return {address()}; }

  /// Collective if the model is sharded and the norm has not been measured.
  View squared() {
    if (state_ == State::void_step) {
      const double nan = std::numeric_limits<double>::quiet_NaN();
      channel_.drain();
      channel_.device().write(view(), &nan, channel_.stream());
      state_ = State::measured;
    }
    // With no collective, since ranks that have joined do not ask.
    if (state_ == State::empty_step) {
      channel_.device().transfer(zeroing(view()), channel_.stream());
      state_ = State::measured;
    }
    if (!measured()) measure_scaled(1);
    return view();
  }

  Norm read() {
    const View on_device = squared();
    channel_.drain();
    double value = 0;
    channel_.device().read(&value, on_device, channel_.stream());
    return {std::sqrt(value), is_finite(value)};
  }

  void clip(double max_norm) {
    if (!(max_norm > 0)) throw UsageError(cat("clip needs a positive norm, not ", max_norm, "."));
    // The norm stays that of the unclipped gradients, so a second call would shrink them again.
    if (std::exchange(clipped_, true)) throw UsageError("clip was called twice after one step.");
    (void)squared();
    scale(1, {address(), max_norm});
  }

 private:
  /// What is known of the norm. A void step's is NaN, and an empty step's 0.
  enum class State : char { unmeasured, empty_step, void_step, measured, shared };

  void begin_result(State state) noexcept {
    state_ = state;
    ++serial_;
    clipped_ = false;
    has_result_ = true;
  }

  [[nodiscard]] double* address() const noexcept { return static_cast<double*>(squared_.get()); }
  [[nodiscard]] View view() const noexcept { return {address(), 1, channel_.device().memory()}; }

  const std::vector<View>& gradients() {
    views_.clear();
    list_(views_);
    return views_;
  }

  void measure_scaled(double factor) {
    channel_.device().measure(gradients(), factor, address(), channel_.stream());
    if (sharded_) {
      const View total = view();
      channel_.all_reduce({&total, 1}, 1);
    }
    state_ = State::measured;
  }

  void scale(double factor, Gate gate) {
    transfers_.clear();
    for (const View& one : gradients()) transfers_.push_back({one, one, factor});
    // What a measuring pass has read last is still in the host's cache.
    if (channel_.device().memory() == Memory::host) std::ranges::reverse(transfers_);
    if (!transfers_.empty()) channel_.device().transfer(transfers_, channel_.stream(), gate);
  }

  Channel& channel_;
  bool sharded_;
  List list_;
  Buffer squared_;
  State state_ = State::unmeasured;
  std::uint64_t serial_ = 0;
  bool has_result_ = false;
  bool clipped_ = false;
  std::vector<View> views_;
  std::vector<Transfer> transfers_;
};

/// A dense or a sparse reducer, as the calls on its norm see it.
class NormHolder {
 public:
  /// Runs `work` on the communication stream, in order with `stream`. Throws `UsageError`, which
  /// names `call`, unless the gradients of a finished step are there.
  virtual void with_norm(const char* call, Stream stream,
                         const std::function<void(GradientNorm&)>& work) = 0;

  Norm norm(Stream stream) {
    Norm result;
    with_norm("norm", stream, [&](GradientNorm& on) { result = on.read(); });
    return result;
  }

  View squared_norm(Stream stream) {
    View result;
    with_norm("squared_norm", stream, [&](GradientNorm& on) { result = on.squared(); });
    return result;
  }

  void clip(double max_norm, Stream stream) {
    with_norm("clip", stream, [&](GradientNorm& on) { on.clip(max_norm); });
  }

 protected:
  ~NormHolder() = default;
};

}  // namespace gradsync::detail
