#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/note_flags.hpp"
#include "gradsync/adapters/torch/detail/parameter_shares.hpp"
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
      : table_(table), channel_(channel), progress_(progress), shares_(table, device) {}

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

  void begin_step() {
    // Until an optimizer has shown itself, this may be the first of its micro-batches.
    const bool was_updated = progress_.has_optimizer()
                                 ? samples_in_pass_ && progress_.updated()
                                 : progress_.cleared() || progress_.steps() >= 64;
    if (was_updated) sample(Sample::in_pass);
  }

  /// Drops the sample, since the parameters have been made equal.
  void forget() noexcept { sample_ = Sample::none; }

  /// `may_ask_device` is false while a graph is being captured.
  void write(AdapterNote& note, bool joined, bool may_ask_device) {
    if (!on_) note.flags |= flag::check_is_off;
    if (joined) forget();
    if (!on_ || joined) return;
    note.flags |=
        progress_.updated_under_no_sync() ? flag::updated_locally : flag::did_not_update_locally;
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
    if (has(flag::updated_locally) && !has(flag::did_not_update_locally)) lenient_for_ = 100;
    awaits_digests_ = has(flag::sample_not_ready);
    if (awaits_digests_) return nullptr;
    forget();
    if (!has(flag::has_sample) || step.outcome != Outcome::reduced) return nullptr;

    const bool differs = note.values_differ[note_value::parameters];
    const std::exception_ptr drift = differs ? compare_now(step) : nullptr;
    if (!drift) {
      samples_in_pass_ |= differs;
      differed_in_pass_ = false;
      lenient_for_ -= std::min<std::size_t>(lenient_for_, 1);
      share_ = (share_ + 1) % shares_.size();
      return nullptr;
    }
    if (has(flag::sampled_in_pass) && !std::exchange(differed_in_pass_, true)) return nullptr;
    if (lenient_for_ > 0) turn_off();
    return on_ ? drift : nullptr;
  }

 private:
  enum class Sample : std::uint8_t { none, after_update, in_pass };

  void sample(Sample when) {
    if (!on_ || awaits_digests_ || sample_ != Sample::none) return;
    shares_.sample(share_, channel_.device());
    sample_ = when;
  }

  std::exception_ptr compare_now(const StepReport& step) {
    channel_.label({"the comparison of the replicas", step.step});
    const bool joined = std::ranges::binary_search(step.joined, channel_.rank());
    const auto pieces = shares_[share_];
    std::vector<std::optional<std::uint64_t>> mine(pieces.size());
    std::vector<std::uint64_t> words(ComparedValues::words_for(pieces.size()));
    const ComparedValues all(words);
    for (std::size_t i = 0; i < pieces.size() && !joined; ++i) {
      all.put(i, mine[i].emplace(shares_.exact_hash(pieces[i])));
    }
    channel_.combine_bits(words);
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      if (!all.differ(i)) continue;
      const Disagreement found(channel_, mine[i], Disagreement::Reference::majority);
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
  const LoopProgress& progress_;
  ParameterShares shares_;
  Sample sample_ = Sample::none;

  // These follow from the combined records, so they are the same on every rank.
  bool on_ = false;
  std::size_t share_ = 0;
  std::size_t lenient_for_ = 0;  ///< Comparisons in which a difference counts as deliberate.
  bool awaits_digests_ = false;
  bool samples_in_pass_ = false;  ///< A difference after an optimizer's step has proved transient.
  bool differed_in_pass_ = false;
};

}  // namespace gradsync::detail::autograd
