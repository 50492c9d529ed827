#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "gradsync/benchmarking/detail/result.hpp"

namespace gradsync::detail::bench {

/// The results as text. A setting is a column if it differs between rows, and else in the heading.
class Table {
 public:
  explicit Table(const std::vector<Result>& results) : results_(results) {
    const auto first = results.front().row.settings();
    for (std::size_t i = 0; i < first.size(); ++i) {
      Column column{i, std::string(setting_names[i]).size()};
      bool differs = false;
      for (const Result& result : results) {
        const std::string value = result.row.settings()[i];
        differs = differs || value != first[i];
        column.width = std::max(column.width, value.size());
      }
      if (differs) {
        columns_.push_back(column);
      } else {
        shared_ += cat(shared_.empty() ? "" : ", ", setting_names[i], " ", first[i]);
      }
    }
  }

  [[nodiscard]] std::string heading(const Flags& flags) const {
    const Result& first = results_.front();
    std::string text = cat(first.ranks, first.ranks == 1 ? " rank" : " ranks");
    if (!flags.model.empty()) {
      text += cat(", ", quote(flags.model), ": ", first.row.model->size(), " tensors of ",
                  first.row.elements, " elements in all");
    }
    if (flags.backward.count() > 0) text += ", backward of " + seconds_text(flags.backward.count());
    text +=
        cat("\n", shared_, "\nalgbw and busbw are GB/s. A speedup above 1 beats the baseline.\n\n",
            padded("size", 9));
    for (const Column& column : columns_)
      text += padded(setting_names[column.setting], column.width + 2);
    return text +
           figures({"time", "spread", "algbw", "busbw", "exposed", "sent", "error", "baseline",
                    "speedup"}) +
           "\n";
  }

  [[nodiscard]] std::string line(const Result& result) const {
    std::string text = padded(bytes_text(result.row.bytes), 9);
    const auto settings = result.row.settings();
    for (const Column& column : columns_)
      text += padded(settings[column.setting], column.width + 2);
    if (!result.timed()) return cat(text, "  refused: ", valid_text(result.refusal, true), "\n");
    const double spread =
        (quantile(result.times, 0.9) - quantile(result.times, 0.1)) / result.time();
    text += figures({seconds_text(result.time()), printed("%.0f%%", 100 * spread),
                     three_digits(result.algbw()), three_digits(result.busbw()),
                     seconds_text(median(result.exposed)), bytes_text(median(result.bytes_sent)),
                     printed("%.1e", result.error), seconds_text(median(result.baseline_times)),
                     printed("%.2f", result.speedup())});
    return text + (result.wrong() ? "  WRONG\n" : "\n");
  }

  /// Names the baselines, the best row of each size, and the best size.
  [[nodiscard]] std::string summary() const {
    std::vector<std::string> baselines;
    for (const Result& result : results_) {
      if (result.timed()) add_once(baselines, result.baseline);
    }
    std::string text =
        cat("\nBaseline: ", list(baselines.size(), 9, [&](std::size_t i) { return baselines[i]; }),
            ", at its best slice size.\n");
    const std::vector<const Result*> best = best_of(results_);
    for (const Result* winner : best) {
      if (!columns_.empty()) text += verdict(*winner, best.size() > 1);
    }
    if (best.size() < 2) return text;
    const Result* peak = best.front();
    for (const Result* winner : best) peak = winner->algbw() > peak->algbw() ? winner : peak;
    return cat(text, "Best bandwidth: ", label(*peak), ", with algbw ", three_digits(peak->algbw()),
               " and busbw ", three_digits(peak->busbw()), " GB/s.\n");
  }

  /// The size, and the settings that are columns.
  [[nodiscard]] std::string label(const Result& result) const {
    return bytes_text(result.row.bytes) + (columns_.empty() ? "" : ", " + as_flags(result));
  }

 private:
  struct Column {
    std::size_t setting;
    std::size_t width;
  };

  static std::string padded(const std::string& text, std::size_t width) {
    return std::string(std::max(width, text.size()) - text.size(), ' ') + text;
  }

  static std::string figures(const std::vector<std::string>& cells) {
    const std::vector<std::size_t> widths{9, 6, 6, 6, 8, 9, 8, 9, 7};
    std::string text;
    for (std::size_t i = 0; i < cells.size(); ++i) text += " " + padded(cells[i], widths[i]);
    return text;
  }

  [[nodiscard]] std::string as_flags(const Result& result) const {
    std::string text;
    for (const Column& column : columns_) {
      std::string value = result.row.settings()[column.setting];
      std::erase(value, ' ');
      if (value != "-")
        text += cat(text.empty() ? "--" : " --", setting_names[column.setting], " ", value);
    }
    return text;
  }

  /// It also says how many rows are too close to tell apart.
  [[nodiscard]] std::string verdict(const Result& winner, bool with_size) const {
    const double slow_step = quantile(winner.times, 0.9);
    const auto close = std::count_if(results_.begin(), results_.end(), [&](const Result& other) {
      return &other != &winner && other.row.workload == winner.row.workload && other.timed() &&
             !other.wrong() && other.time() <= slow_step;
    });
    return cat("Best", with_size ? " at " + bytes_text(winner.row.bytes) : "", ": ",
               as_flags(winner), ", in ", seconds_text(winner.time()), " with an error of ",
               printed("%.1e", winner.error), ".",
               close == 0 ? ""
                          : cat(" ", close, close == 1 ? " other row is" : " other rows are",
                                " within its spread."),
               "\n");
  }

  const std::vector<Result>& results_;
  std::vector<Column> columns_;
  std::string shared_;
};

}  // namespace gradsync::detail::bench
