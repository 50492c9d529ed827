#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "gradsync/core/options.hpp"
#include "gradsync/detail/comm/agreement.hpp"
#include "gradsync/detail/reducer/bucket_exchange.hpp"
#include "gradsync/detail/comm/step_record.hpp"

namespace gradsync::detail {

enum class Ending : std::uint8_t { normal, abandon, joined };

/// What an adapter sends with the step record, so that it needs no exchange of its own.
struct AdapterNote {
  std::uint64_t fingerprint = 0;  ///< Compared across the ranks.
  std::uint32_t flags = 0;        ///< ORed over the ranks.
};

struct CombinedNote {
  bool fingerprints_differ = false;
  std::uint32_t flags = 0;
};

/// What this rank says of a step. What stands before `tag` is fixed from the first launch on,
/// and the rest from `start_finish` on.
struct Declaration {
  std::uint64_t step = 0;
  double weight = 1;
  double loss_scale = 1;
  bool out_of_data = false;
  std::optional<std::uint64_t> tag{};
  AdapterNote note{};
  Ending ending = Ending::normal;
  Clock::time_point finish_began{};
};

/// Turns the ranks' weights into a step's factors.
class Weights {
 public:
  Weights(Channel& channel, Reduction reduction)
      : channel_(channel), reduction_(reduction), all_(static_cast<std::size_t>(channel.size())) {}

  /// Collective under `weighted_mean`. No factor is above 1, so no weight can overflow a wire.
  Scales agree(const Declaration& declared) {
    if (reduction_ != Reduction::weighted_mean) {
      const double common = reduction_ == Reduction::mean ? 1.0 / channel_.size() : 1.0;
      return {declared.weight, common, declared.loss_scale};
    }
    channel_.begin({"the ranks' weights", declared.step});
    std::fill(all_.begin(), all_.end(), 0);
    all_[static_cast<std::size_t>(channel_.rank())] = same_bits<std::uint64_t>(declared.weight);
    channel_.combine_bits(all_);
    double largest = 0;
    total_ = 0;
    for (const std::uint64_t bits : all_) {
      largest = std::max(largest, same_bits<double>(bits));
      total_ += same_bits<double>(bits);
    }
    if (total_ == 0) return {0, 1, declared.loss_scale};
    return {declared.weight / largest, largest / total_, declared.loss_scale};
  }

  /// Given how many ranks had a weight.
  [[nodiscard]] double total(std::size_t ranks) const noexcept {
    return reduction_ == Reduction::weighted_mean ? total_ : static_cast<double>(ranks);
  }

  /// What corrects the divisor of a plain mean, which was applied before the record was known.
  [[nodiscard]] double correction(std::size_t ranks) const noexcept {
    return reduction_ == Reduction::mean ? channel_.size() / static_cast<double>(ranks) : 1;
  }

 private:
  Channel& channel_;
  Reduction reduction_;
  std::vector<std::uint64_t> all_;
  double total_ = 0;
};

/// Fails every rank with a `MismatchError` if a combined record has a value on which they differ.
inline void require_agreement(Channel& channel, const StepRecord& record, const StepRecord& mine,
                              std::uint64_t step) {
  struct Check {
    StepRecord::Value value;
    const char* name;
    const char* advice;
  };
  for (const auto& [value, name, advice] : {
           Check{StepRecord::step, "step number", "Every rank must finish every step."},
           Check{StepRecord::plan, "plan",
                 "Every rank must capture its CUDA graphs at the same steps, and replay and "
                 "destroy a StepGraph at the same steps."},
           Check{StepRecord::tag, "tag",
                 "The ranks have run different numbers of backward passes or optimizer steps."},
           Check{StepRecord::loss_scale, "loss scale", "Set the same loss scale on every rank."},
       }) {
    if (!record.disputed(value)) continue;
    const std::vector<std::uint64_t> given = gather(channel, mine.get(value) ? 1 : 0);
    const std::vector<std::uint64_t> values = gather(channel, mine.get(value).value_or(0));
    const auto first =
        static_cast<std::size_t>(std::find(given.begin(), given.end(), 1) - given.begin());
    std::vector<int> others;
    for (std::size_t r = first; r < values.size(); ++r) {
      if (given[r] != 0 && values[r] != values[first]) others.push_back(static_cast<int>(r));
    }
    const auto text = [&, scale = value == StepRecord::loss_scale](std::size_t r) {
      return scale ? cat(same_bits<double>(values[r])) : cat(values[r]);
    };
    channel.fail_together(
        MismatchError(cat("step ", step, ": the ", name, " is ", text(first), " on rank ", first,
                          ", but differs on ", rank_list(others), " (rank ", others.front(),
                          " has ", text(static_cast<std::size_t>(others.front())), "). ", advice),
                      {step, others}));
  }
}

/// How a pinned step differs from the one that it must repeat, if it does.
inline std::optional<UsageError> departure_from(StepRecord& pinned, StepRecord& record,
                                                const Model& model, std::uint64_t step) {
  const char* advice = " A captured step must repeat the step before it.";
  for (ParamId id = 0; id < model.size(); ++id) {
    const bool used = record[StepRecord::used][id];
    if (used == pinned[StepRecord::used][id] && !record[StepRecord::late][id]) continue;
    return UsageError(
        cat("step ", step, ": ", quote(model[id].name),
            used ? " got a gradient that it did not get before." : " got no gradient.", advice),
        {step, {}, {model[id].name}});
  }
  if (record[StepRecord::weighted].count() != pinned[StepRecord::weighted].count() ||
      record[StepRecord::abandoned].count() > 0) {
    return UsageError(cat("step ", step, ": other ranks took part than before.", advice), {step});
  }
  return std::nullopt;
}

}  // namespace gradsync::detail
