#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradsync/benchmarking/detail/memory.hpp"
#include "gradsync/benchmarking/detail/model_file.hpp"
#include "gradsync/benchmarking/detail/output.hpp"
#include "gradsync/benchmarking/detail/trial.hpp"

namespace gradsync::detail::bench {

/// The rows of a run, on one rank. Rank 0 says which row takes how many steps, and the others
/// follow. One row at a time holds memory.
class Session {
 public:
  /// Collective. Throws `Refusal` for bad input, and if no row fits in memory.
  Session(const Choices& choices, const Flags& flags, Group& group)
      : choices_(choices), flags_(flags), group_(group) {
    std::string text;
    all_or_none(group, [&] {
      if (group.rank() == 0 && !flags.model.empty()) text = read_model_text(flags.model);
    });
    text = text_of_rank(group, 0, text);
    all_or_none(group, [&] {
      Model model;
      if (!flags.model.empty()) {
        model = std::make_shared<std::vector<Parameter>>(parse_model(text, flags.model));
      }
      for (const Row& row : rows_of(choices, flags, model)) results_.push_back({row, group.size()});
    });
    for (const std::string& name : flags.chosen.at("backend")) {
      const auto& make = choices.backends[name].platform;
      platforms_[name] = make ? make(group) : group.platform();
    }
    refuse_rows_beyond_memory();
    if (group.rank() == 0) output_.emplace(flags, results_);
    all_or_none(group, [&] {
      if (output_) output_->check_file();
    });
  }

  [[nodiscard]] const std::vector<Result>& results() const { return results_; }
  /// Only on rank 0.
  Output& output() { return *output_; }

  /// On rank 0: starts `steps` steps of a row on every rank, each of which needs a call of `step`.
  /// Returns false if the row is refused.
  bool lead(std::size_t index, std::int64_t steps) {
    std::array order{static_cast<std::int64_t>(index), steps};
    group_.broadcast(order, 0);
    return prepare(index);
  }

  void step() {
    trial_->take_turns();
    report_progress();
  }

  /// On rank 0: ends `follow` on the others.
  void dismiss() {
    std::array<std::int64_t, 2> order{-1, 0};
    group_.broadcast(order, 0);
  }

  void follow() {
    for (std::array<std::int64_t, 2> order{}; group_.broadcast(order, 0), order[0] >= 0;) {
      if (!prepare(static_cast<std::size_t>(order[0]))) continue;
      for (std::int64_t done = 0; done < order[1]; ++done) step();
    }
  }

 private:
  /// A GPU needs no such check, since it refuses what it does not have.
  void refuse_rows_beyond_memory() {
    const double available = available_bytes();
    bool any_fits = false;
    for (Result& result : results_) {
      if (platforms_.at(result.row.backend)->device().memory() == Memory::host) {
        result.refusal = first_complaint(
            group_, memory_complaint(choices_, result.row, group_.local_size(), available));
      }
      any_fits = any_fits || result.refusal.empty();
    }
    if (!any_fits) throw Refusal(results_.front().refusal);
  }

  bool prepare(std::size_t index) {
    Result& result = results_[index];
    if (!result.refusal.empty()) return false;
    if (trial_ && index == current_) return true;
    trial_.reset();
    group_.line_up();
    current_ = index;
    try {
      trial_.emplace(choices_, group_, *platforms_.at(result.row.backend), flags_.backward, result);
    } catch (const Refusal& refusal) {
      result.refusal = refusal.what();
      return false;
    }
    const Row& row = result.row;
    std::size_t& slice =
        best_slices_[cat(result.baseline, row.bytes, row.dtype, row.precision, row.way)];
    result.baseline_slice = slice;
    trial_->warm_up([&] { report_progress(); });
    slice = result.baseline_slice;
    return true;
  }

  void report_progress() {
    if (output_) output_->progress(current_);
  }

  const Choices& choices_;
  const Flags& flags_;
  Group& group_;
  std::vector<Result> results_;
  std::map<std::string, std::shared_ptr<Platform>> platforms_;  ///< By backend.
  std::map<std::string, std::size_t> best_slices_;  ///< Rows with one baseline tune it once.
  std::optional<Output> output_;
  std::optional<Trial> trial_;
  std::size_t current_ = 0;
};

}  // namespace gradsync::detail::bench
