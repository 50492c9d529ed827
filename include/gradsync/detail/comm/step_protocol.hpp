#pragma once

// How the ranks agree on a step's weights and on its outcome. Dense and sparse reducers share it.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/core/options.hpp"
#include "gradsync/core/report.hpp"
#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/comm/step_record.hpp"
#include "gradsync/device/element.hpp"

namespace gradsync::detail {

enum class Ending : std::uint8_t { normal, abandon, joined };

/// What this rank says of a step. The fields before `tag` are fixed from the first launch on, and
/// the rest from `start_finish` on.
struct Declaration {
  std::uint64_t step = 0;
  double weight = 1;
  double loss_scale = 1;
  bool out_of_data = false;
  std::optional<std::uint64_t> tag{};
  AdapterNote note{};
  Ending ending = Ending::normal;
  Clock::time_point finish_began{};

  [[nodiscard]] bool contributes() const noexcept { return weight > 0 && ending == Ending::normal; }

  /// Throws `UsageError` for a weight that `reduction` does not allow.
  void set_weight(double value, Reduction reduction) {
    if (!(value >= 0 && value <= 1e300)) {
      throw UsageError(cat("a weight must be finite and not negative, and ", value, " is not."));
    }
    if (reduction != Reduction::weighted_mean && value != 0 && value != 1) {
      throw UsageError(
          cat("a weight of ", value, " needs Reduction::weighted_mean in the options."));
    }
    weight = value;
  }

  static void check_loss_scale(double scale) {
    if (!(scale > 0) || !is_finite(scale)) {
      throw UsageError(cat("a loss scale must be finite and positive, and ", scale, " is not."));
    }
  }

  /// Only the loss scale stays in force.
  void next_step() noexcept { *this = {.step = step + 1, .loss_scale = loss_scale}; }
};

/// The factors of a step. The gradient is `common * sum(local * contribution)`, still with the loss
/// scale, and with a divisor that takes every rank to be taking part.
struct Scales {
  double local = 1;
  double common = 1;
  double loss = 1;
  /// False on a rank that contributes nothing. Its loss scale may be stale, so it leaves its
  /// residuals alone.
  bool feedback = true;
};

inline const char* name_of_reduction(Reduction reduction) noexcept {
  return reduction == Reduction::sum    ? "sum"
         : reduction == Reduction::mean ? "mean"
                                        : "weighted_mean";
}

/// A step is `agree_on_scales`, `begin_record`, the owner's additions to that record, and `decide`.
class StepProtocol {
 public:
  /// `blank` has the size of the owner's records.
  StepProtocol(Channel& channel, Reduction reduction, const StepRecord& blank)
      : channel_(channel),
        reduction_(reduction),
        weights_(static_cast<std::size_t>(channel.size())),
        mine_(blank),
        combined_(blank) {}

  /// Collective under `weighted_mean`. No factor is above 1, so no weight can overflow a wire.
  Scales agree_on_scales(const Declaration& declared) {
    Scales scales{declared.weight, reduction_ == Reduction::mean ? 1.0 / channel_.size() : 1.0,
                  declared.loss_scale, declared.weight > 0 && !declared.out_of_data};
    if (reduction_ != Reduction::weighted_mean) return scales;
    channel_.label({"the ranks' weights", declared.step});
    std::ranges::fill(weights_, 0);
    weights_[rank()] = same_bits<std::uint64_t>(declared.weight);
    channel_.combine_bits(weights_);
    double largest = 0;
    total_weight_ = 0;
    for (const std::uint64_t bits : weights_) {
      largest = std::max(largest, same_bits<double>(bits));
      total_weight_ += same_bits<double>(bits);
    }
    if (total_weight_ > 0) {
      scales.local /= largest;
      scales.common = largest / total_weight_;
    }
    return scales;
  }

  /// Starts this rank's record with what it has declared.
  StepRecord& begin_record(const Declaration& declared) {
    mine_.reset();
    const ComparedValues values = mine_.values();
    values.put(StepRecord::step, declared.step);
    if (declared.tag) values.put(StepRecord::tag, *declared.tag);
    values.put(StepRecord::fingerprint, declared.note.fingerprint);
    for (std::size_t i = 0; i < declared.note.values.size(); ++i) {
      if (const auto& value = declared.note.values[i])
        values.put(StepRecord::first_note + i, *value);
    }
    if (declared.contributes()) {
      values.put(StepRecord::loss_scale, same_bits<std::uint64_t>(declared.loss_scale));
    }
    mine_.put_adapter_flags(declared.note.flags);
    mine_[StepRecord::weighted].set(rank(), declared.weight > 0);
    mine_[StepRecord::abandoned].set(rank(), declared.ending == Ending::abandon);
    mine_[StepRecord::joined].set(rank(), declared.ending == Ending::joined);
    return mine_;
  }

  /// Collective: ORs the ranks' records. All throw `MismatchError` if they differ where they must
  /// not.
  void combine(std::uint64_t step) {
    combined_ = mine_;
    channel_.combine_bits(combined_.words());
    require_equal(StepRecord::step, step, "step number", "Every rank must finish every step.");
    require_equal(StepRecord::plan, step, "plan",
                  "Every rank must capture its CUDA graphs at the same steps, and replay and "
                  "destroy a StepGraph at the same steps.");
    require_equal(StepRecord::tag, step, "tag",
                  "The ranks have run different numbers of backward passes or optimizer steps, or "
                  "only some have cleared their gradients.");
    require_equal(StepRecord::loss_scale, step, "loss scale",
                  "Set the same loss scale on every rank.");
  }

  /// Collective: combines the records, and reports the outcome and the ranks that took part.
  void decide(const Declaration& declared, StepReport& report) {
    mine_.put_time(rank(), Clock::now() - declared.finish_began);
    combine(declared.step);
    // All ranks get the record at about one time, so no clocks need to be compared.
    report.waited = Clock::now() - declared.finish_began - combined_.shortest_time();
    report.step = declared.step;
    combined_[StepRecord::abandoned].list(report.abandoned_by);
    combined_[StepRecord::joined].list(report.joined);
    report.total_weight = reduction_ == Reduction::weighted_mean ? total_weight_ : weighted_ranks();
    for (std::size_t r = 0; r < weights_.size(); ++r) {
      if (!combined_[StepRecord::joined][r]) last_rank_with_data_ = static_cast<int>(r);
    }

    if (!report.abandoned_by.empty()) {
      report.outcome = Outcome::abandoned;
    } else if (report.joined.size() == weights_.size()) {
      report.outcome = Outcome::all_joined;
    } else {
      // Only ranks that contribute give a loss scale.
      const bool any_weight = combined_.values().get(StepRecord::loss_scale).has_value();
      report.outcome = any_weight ? Outcome::reduced : Outcome::no_weight;
    }
  }

  [[nodiscard]] StepRecord& mine() noexcept { return mine_; }
  [[nodiscard]] StepRecord& combined() noexcept { return combined_; }
  [[nodiscard]] int last_rank_with_data() const noexcept { return last_rank_with_data_; }

  /// For a step that was reduced: the contributing ranks' loss scale.
  [[nodiscard]] double loss_scale() noexcept {
    return same_bits<double>(combined_.values().get(StepRecord::loss_scale).value_or(0));
  }

  /// For a step that was reduced: corrects the divisor of a plain mean for the ranks of weight 0.
  [[nodiscard]] double correction() noexcept {
    return reduction_ == Reduction::mean ? channel_.size() / weighted_ranks() : 1;
  }

  /// `scales.common` with that correction, rounded once.
  [[nodiscard]] double final_scale(Scales scales) noexcept {
    return reduction_ == Reduction::mean ? 1 / weighted_ranks() : scales.common;
  }

 private:
  [[nodiscard]] std::size_t rank() const noexcept {
    return static_cast<std::size_t>(channel_.rank());
  }
  [[nodiscard]] double weighted_ranks() noexcept {
    return static_cast<double>(combined_[StepRecord::weighted].count());
  }

  void require_equal(StepRecord::Value value, std::uint64_t step, const char* name,
                     const char* advice) {
    if (!combined_.values().differ(value)) return;
    const Disagreement found(channel_, mine_.values().get(value));
    const auto text = [&](int rank) {
      const std::uint64_t bits = found.value_of(rank);
      return value == StepRecord::loss_scale ? cat(same_bits<double>(bits)) : cat(bits);
    };
    const int other = found.others.front();
    channel_.fail_together(
        MismatchError(cat("step ", step, ": the ", name, " is ", text(found.reference), " on rank ",
                          found.reference, ", but differs on ", rank_list(found.others), " (rank ",
                          other, " has ", text(other), "). ", advice),
                      {step, found.others}));
  }

  Channel& channel_;
  Reduction reduction_;
  std::vector<std::uint64_t> weights_;  ///< By rank, as bits.
  double total_weight_ = 0;
  StepRecord mine_;
  StepRecord combined_;
  int last_rank_with_data_ = 0;
};

}  // namespace gradsync::detail
