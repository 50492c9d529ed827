#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/core/report.hpp"
#include "gradsync/detail/comm/combination.hpp"
#include "gradsync/detail/comm/step_record.hpp"

namespace gradsync::detail {

/// Carries the caller's metrics in the extra words of the step record.
class StepMetrics {
 public:
  /// What the ranks must agree on. Throws for metrics that a reducer cannot have.
  static std::vector<std::string> describe(std::span<const Metric> metrics) {
    if (metrics.size() > limits::metrics) {
      throw ResourceError(
          cat(metrics.size(), " metrics are more than the limit of ", limits::metrics, "."));
    }
    std::vector<std::string> facts;
    for (const Metric& metric : metrics) {
      facts.push_back(
          cat("the metric ", quote(metric.name), " as a ", name_of_combine(metric.combine)));
    }
    return facts;
  }

  StepMetrics(std::span<const Metric> metrics, int rank, int ranks)
      : metrics_(metrics),
        rank_(static_cast<std::size_t>(rank)),
        ranks_(static_cast<std::size_t>(ranks)),
        mine_(metrics.size()) {}

  [[nodiscard]] std::size_t record_words() const noexcept { return metrics_.size() * ranks_; }

  void set(std::size_t index, double value) {
    if (index >= mine_.size()) {
      throw UsageError(cat("set_metric was given metric ", index, ", but there are only ",
                           mine_.size(), " metrics. Name each when you build the reducer."));
    }
    mine_[index] = number_word(value);
  }

  [[nodiscard]] bool any_set() const noexcept {
    return std::ranges::any_of(mine_, [](std::uint64_t word) { return word != 0; });
  }

  /// Moves this step's values into the record.
  void write(StepRecord& mine) noexcept {
    for (std::size_t i = 0; i < mine_.size(); ++i) {
      mine.extra()[(i * ranks_) + rank_] = std::exchange(mine_[i], 0);
    }
  }

  void read(StepRecord& combined, StepReport& report) const {
    report.metrics.resize(metrics_.size());
    for (std::size_t i = 0; i < metrics_.size(); ++i) {
      report.metrics[i] =
          combine_numbers(combined.extra().subspan(i * ranks_, ranks_), metrics_[i].combine);
    }
  }

 private:
  std::span<const Metric> metrics_;
  std::size_t rank_;
  std::size_t ranks_;
  std::vector<std::uint64_t> mine_;
};

}  // namespace gradsync::detail
