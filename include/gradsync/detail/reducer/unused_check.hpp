#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/comm/step_record.hpp"
#include "gradsync/detail/reducer/schedule.hpp"
#include "gradsync/unused/any.hpp"

namespace gradsync::detail {

/// Asks the unused-parameter policy about each parameter that some rank gave no gradient, and turns
/// its verdicts into a warning, an error or gradients of zeros.
class UnusedCheck {
 public:
  UnusedCheck(const Model& model, Channel& channel, const Schedule& schedule, unused::Any policy)
      : model_(model),
        channel_(channel),
        schedule_(schedule),
        policy_(std::move(policy)),
        zero_filled_(model.size()),
        warned_(model.size()) {}

  /// Collective. `mine` is this rank's record before it was combined. Returns the error of a step
  /// that the policy rejects.
  std::optional<UnusedParameterError> judge(StepRecord& record, StepRecord& mine,
                                            std::uint64_t step) {
    const Bits missing = record[StepRecord::missing];
    const Bits used = record[StepRecord::used];
    std::vector<ParamId> rejected;
    std::vector<ParamId> dead;
    for (ParamId id = 0; id < model_.size(); ++id) {
      zero_filled_[id] = false;
      if (!missing[id]) continue;
      const std::uint64_t steps_unused = used[id] ? 0 : schedule_.steps_unused(id) + 1;
      const Verdict verdict = policy_.judge({id, model_[id], step, steps_unused});
      zero_filled_[id] = verdict == Verdict::zero_fill && !used[id];
      if (verdict == Verdict::reject) rejected.push_back(id);
      if (verdict == Verdict::warn && !warned_[id]) dead.push_back(id);
    }
    if (!dead.empty()) warn(dead, step);
    if (rejected.empty()) return std::nullopt;
    return rejection(rejected, mine[StepRecord::missing], step);
  }

  [[nodiscard]] bool zero_filled(ParamId id) const noexcept { return zero_filled_[id]; }

  /// Appends the parameters that are not frozen, and that no rank has used.
  void list_unused(Bits used, std::vector<ParamId>& unused) const {
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (!used[id] && !model_[id].frozen) unused.push_back(id);
    }
  }

 private:
  void warn(const std::vector<ParamId>& dead, std::uint64_t step) {
    for (const ParamId id : dead) warned_[id] = true;
    if (channel_.rank() != 0) return;  // every rank would say the same
    const std::vector<std::string> names = model_.names(dead);
    channel_.warn(cat("step ", step, ": no gradient for ",
                      list(names.size(), 100, [&](std::size_t i) { return quote(names[i]); }),
                      " in the last ", schedule_.steps_unused(dead.front()) + 1,
                      " steps. If that is intended, freeze them."));
  }

  UnusedParameterError rejection(const std::vector<ParamId>& rejected, Bits missing_here,
                                 std::uint64_t step) {
    // One bit for each parameter that the message spells out, and one for all the others.
    constexpr std::size_t spelled_out = 8;
    std::uint64_t mask = 0;
    for (std::size_t i = 0; i < rejected.size(); ++i) {
      if (missing_here[rejected[i]]) mask |= std::uint64_t{1} << std::min(i, spelled_out);
    }
    const std::vector<std::uint64_t> masks = gather(channel_, mask);
    const std::string text = list(rejected.size(), spelled_out, [&](std::size_t i) {
      const auto ranks = ranks_where(masks, [&](std::uint64_t m) { return ((m >> i) & 1U) != 0; });
      return cat(quote(model_[rejected[i]].name), " got no gradient on ", rank_list(ranks), " (of ",
                 channel_.size(), ")");
    });
    return UnusedParameterError(
        cat("step ", step, ": ", text, ". Freeze what is not trained, or use unused::KeepAbsent."),
        {step, ranks_where(masks, [](std::uint64_t m) { return m != 0; }), model_.names(rejected)});
  }

  const Model& model_;
  Channel& channel_;
  const Schedule& schedule_;
  unused::Any policy_;
  std::vector<bool> zero_filled_;
  std::vector<bool> warned_;
};

}  // namespace gradsync::detail
