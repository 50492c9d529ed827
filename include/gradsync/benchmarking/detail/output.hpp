#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>
#include <vector>

#include "gradsync/benchmarking/detail/json.hpp"
#include "gradsync/benchmarking/detail/table.hpp"

namespace gradsync::detail::bench {

/// What rank 0 writes: each row as it ends, progress in between, and the JSON file.
class Output {
 public:
  Output(const Flags& flags, const std::vector<Result>& results)
      : flags_(flags), results_(results), table_(results), shown_(results.size()) {}

  /// Throws `UsageError` if the JSON file cannot be written. It leaves the path as it is.
  void check_file() const {
    if (flags_.json.empty()) return;
    std::error_code absent;
    if (std::filesystem::equivalent(flags_.json, flags_.model, absent)) {
      throw UsageError("--json names the model file. Choose another.");
    }
    const bool is_new = !exists(std::filesystem::symlink_status(flags_.json, absent));
    if (!std::ofstream(flags_.json, std::ios::app)) throw UsageError(cannot_write());
    if (is_new) std::filesystem::remove(flags_.json, absent);
  }

  /// Says where the run is, after five seconds of silence.
  void progress(std::size_t index) {
    if (Clock::now() - last_ < Seconds(5)) return;
    const Result& result = results_[index];
    const std::string text =
        cat("[row ", index + 1, " of ", results_.size(), ", after ",
            printed("%.0f", Seconds(Clock::now() - start_).count()), " s] ", table_.label(result),
            ": ", result.timed() ? cat(result.times.size(), " steps") : "warming up");
    (void)std::fprintf(stderr, "%s\n", text.c_str());
    last_ = Clock::now();
  }

  /// An interrupted run keeps its finished rows in the JSON file.
  void show(std::size_t index) {
    if (shown_[index]) return;
    shown_[index] = true;
    print((any_shown_ ? "" : table_.heading(flags_)) + table_.line(results_[index]));
    any_shown_ = true;
    std::error_code absent;
    // A pipe or a terminal gets only the whole table.
    if (!flags_.json.empty() && !std::filesystem::is_other(flags_.json, absent)) write_file(false);
  }

  void finish() {
    print(table_.summary());
    if (!flags_.json.empty()) write_file(true);
  }

 private:
  void print(const std::string& text) {
    (void)std::fputs(text.c_str(), stdout);
    (void)std::fflush(stdout);
    last_ = Clock::now();
  }

  void write_file(bool complete) const {
    const std::string json = json_of(flags_, results_, complete);
    if (!(std::ofstream(flags_.json) << json << std::flush)) throw Error(cannot_write());
  }

  [[nodiscard]] std::string cannot_write() const {
    return cat("cannot write ", quote(flags_.json), ": ", std::strerror(errno), ".");
  }

  const Flags& flags_;
  const std::vector<Result>& results_;
  Table table_;
  std::vector<bool> shown_;
  bool any_shown_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_ = start_;
};

}  // namespace gradsync::detail::bench
