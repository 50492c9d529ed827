#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/note_flags.hpp"
#include "gradsync/adapters/torch/detail/parameter_shares.hpp"
#include "gradsync/adapters/torch/detail/share_comparison.hpp"
#include "gradsync/adapters/torch/detail/training_loop.hpp"

namespace gradsync::detail::autograd {

/// Finds replicas that drift apart, by a digest of one share of the parameters in each step record.
///
/// Ranks may differ for a while by design: in a pass with perturbed weights, or between a sharded
/// optimizer's step and its broadcast. So a share has drifted only if it differs at two times:
/// after an optimizer's step and at the end of a later pass, or else in two passes in a row.
class ReplicaCheck {
 public:
  ReplicaCheck(ParameterTable& table, Channel& channel, at::Device device,
               const LoopProgress& progress)
      : table_(table),
        channel_(channel),
        device_(device),
        progress_(progress),
        shares_(table, device),
        keeps_values_(!is_gpu(device) && shares_.size() == 1) {}

  /// With `equal_at_start` false, a difference in the first round of shares ends the check.
  void turn_on(bool equal_at_start) noexcept {
    on_ = channel_.size() > 1;
    lenient_for_ = equal_at_start ? 0 : shares_.size();
  }
  /// The other ranks follow at the next step.
  void turn_off() noexcept { on_ = false; }
  [[nodiscard]] bool is_on() const noexcept { return on_; }

  void after_optimizer_step() {
    if (!samples_in_pass_ && progress_.follows_its_step()) sample(Sample::after_update);
  }

  /// Updates by hand may leave no trace. So while a share is under suspicion, its values show
  /// whether the loop changes them between the passes of one step.
  void begin_accumulating_pass() {
    if (on_ && differed_in_pass_ && !progress_.has_optimizer() && !before_accumulating_)
      before_accumulating_ = hash_now();
  }

  void begin_step() {
    const auto before = std::exchange(before_accumulating_, {});
    moved_while_accumulating_ = before && before != hash_now();
    // Until an optimizer has shown itself, this may be the first of its micro-batches.
    const bool was_updated = progress_.has_optimizer()
                                 ? samples_in_pass_ && progress_.updated()
                                 : progress_.cleared() || progress_.steps() >= 64;
    if (was_updated) sample(Sample::in_pass);
  }

  /// Drops the sample, since the parameters have been made equal.
  void forget() noexcept {
    sample_ = Sample::none;
    values_.clear();
  }

  /// `may_ask_device` is false while a graph is being captured.
  void write(AdapterNote& note, bool joined, bool may_ask_device) {
    if (!on_) note.flags |= flag::check_is_off;
    if (joined) forget();
    if (!on_ || joined) return;
    const bool local =
        std::exchange(moved_while_accumulating_, false) || progress_.updated_under_no_sync();
    note.flags |= local ? flag::updated_locally : flag::did_not_update_locally;
    if (sample_ == Sample::none) return;
    const auto digest = may_ask_device ? shares_.digest() : std::nullopt;
    note.values[note_value::parameters] = digest;
    note.flags |= flag::has_sample | (digest ? 0 : flag::sample_not_ready) |
                  (sample_ == Sample::in_pass ? flag::sampled_in_pass : 0);
  }

  /// Collective if the digests differ. Returns a `DriftError`, on every rank or on none.
  std::exception_ptr judge(const CombinedNote& note, const StepReport& step) {
    const auto has = [&](std::uint32_t flag) { return (note.flags & flag) != 0; };
    if (has(flag::check_is_off)) turn_off();
    if (!on_) return nullptr;
    // Local SGD. Its optimizers' states differ, so the replicas may part again after averaging.
    if (has(flag::updated_locally) && !has(flag::did_not_update_locally))
      lenient_for_ = shares_.size() + 2;
    awaits_digests_ = has(flag::sample_not_ready);
    if (awaits_digests_) return nullptr;
    const std::vector<at::Tensor> sampled = std::move(values_);
    forget();
    pause_ -= std::min<std::size_t>(pause_, 1);
    if (!has(flag::has_sample) || step.outcome != Outcome::reduced) return nullptr;
    if (!note.values_differ[note_value::parameters]) return go_on();

    const bool joined = std::ranges::binary_search(step.joined, channel_.rank());
    const ShareComparison now = compare(joined ? Values() : shares_.copy(share_), step);
    samples_in_pass_ |= now.same_bits();
    if (now.any_apart()) {
      const bool is_first = has(flag::sampled_in_pass) && !std::exchange(differed_in_pass_, true);
      if (!std::exchange(keeps_values_, true) || is_first) return nullptr;
      if (auto drift = find_drift(compare(sampled, step), now, step)) {
        if (lenient_for_ > 0) turn_off();
        return on_ ? drift : nullptr;
      }
    }
    // These will differ again, and each comparison makes the host wait for a GPU.
    if (!now.same_bits() && is_gpu(device_)) pause_ = 16;
    return go_on();
  }

 private:
  enum class Sample : std::uint8_t { none, after_update, in_pass };
  using Values = std::vector<at::Tensor>;

  void sample(Sample when) {
    if (!on_ || awaits_digests_ || pause_ > 0 || sample_ != Sample::none) return;
    shares_.sample(share_, channel_.device());
    if (keeps_values_) values_ = shares_.copy(share_);
    sample_ = when;
  }

  std::uint64_t hash_now() const {
    Hash hash;
    for (const at::Tensor& piece : shares_.copy(share_)) hash.add(ParameterShares::hash(piece));
    return hash.value();
  }

  /// To the next share.
  std::nullptr_t go_on() noexcept {
    differed_in_pass_ = false;
    lenient_for_ -= std::min<std::size_t>(lenient_for_, 1);
    share_ = (share_ + 1) % shares_.size();
    return nullptr;
  }

  ShareComparison compare(const Values& values, const StepReport& step) {
    channel_.label({"the comparison of the replicas", step.step});
    return {channel_, device_, shares_[share_].size(), values, step.step};
  }

  std::exception_ptr find_drift(const ShareComparison& then, const ShareComparison& now,
                                const StepReport& step) {
    const auto pieces = shares_[share_];
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (!then.apart(i) || !now.apart(i)) continue;
      const Disagreement found = then.outliers(i);
      const std::string& name = table_.entries()[pieces[i].index].parameter.name();
      return std::make_exception_ptr(
          DriftError(cat("step ", step.step, ": the replicas have drifted apart: ", quote(name),
                         " on ", rank_list(found.others), " (of ", channel_.size(),
                         ") is not what it is on rank ", found.reference, ". ", causes),
                     {step.step, found.others, {name}}));
    }
    return nullptr;
  }

  static constexpr const char* causes =
      "Likely causes: an update from gradients that were not synchronised; a parameter that each "
      "rank edits or loads by itself; optimizers, their states, learning rates or loss scales "
      "that differ by rank; or different numbers of backward passes or optimizer steps. If the "
      "ranks are meant to differ, pass check_replicas=False.";

  ParameterTable& table_;
  Channel& channel_;
  at::Device device_;
  const LoopProgress& progress_;
  ParameterShares shares_;
  Sample sample_ = Sample::none;
  Values values_;  ///< Of the sample, if it `keeps_values_`.
  std::optional<std::uint64_t> before_accumulating_;
  bool moved_while_accumulating_ = false;

  // These follow from the combined records, so they are the same on every rank.
  std::atomic<bool> on_ = false;
  std::size_t share_ = 0;
  std::size_t lenient_for_ = 0;  ///< Comparisons in which a difference counts as deliberate.
  std::size_t pause_ = 0;        ///< Steps without a sample.
  bool keeps_values_;  ///< At first only where that costs nothing, and then once a share differs.
  bool awaits_digests_ = false;
  bool samples_in_pass_ = false;  ///< A difference after an optimizer's step has proved transient.
  bool differed_in_pass_ = false;
};

}  // namespace gradsync::detail::autograd
