#pragma once

// Google Benchmark runs on rank 0 alone, where it chooses the rows and their numbers of steps.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "gradsync/benchmarking/detail/session.hpp"

namespace gradsync::detail::bench {

/// Throws `UsageError` for a flag that it does not take. It keeps the program's name.
inline void start_google_benchmark(std::vector<std::string> words) {
  static std::string program = "gradsync";
  std::vector<char*> arguments{program.data()};
  for (std::string& word : words) {
    if (word.starts_with("--benchmark_format")) {
      throw UsageError("--benchmark_format does not apply to the table. Use --json FILE.");
    }
    arguments.push_back(word.data());
  }
  int count = static_cast<int>(arguments.size());
  arguments.push_back(nullptr);
  // It would print its help for some bad values, and exit with the status 0.
  ::benchmark::Initialize(&count, arguments.data(), [] {
    throw UsageError("a --benchmark_ flag has a value that Google Benchmark does not take.");
  });
  if (count > 1) {
    throw UsageError(
        cat("Google Benchmark has no flag ", quote(arguments[1]), ", or not with that value."));
  }
}

class Driver final : public ::benchmark::BenchmarkReporter {
 public:
  Driver(Session& session, const Flags& flags) : session_(session), flags_(flags) {}

  /// Returns how many rows the filter has chosen.
  std::size_t run_all() {
    for (std::size_t index = 0; index < session_.results().size(); ++index) {
      const std::string name = session_.results()[index].row.name();
      if (!index_of_.emplace(name, index).second) continue;
      auto* entry = ::benchmark::RegisterBenchmark(
          name.c_str(), [this, index](::benchmark::State& state) { measure(state, index); });
      // An iteration is a turn of both sides with its barriers, so that a row's length is bounded
      // however quick the step is. The step's own time is a counter.
      entry->UseRealTime()->Unit(::benchmark::kMicrosecond);
      if (flags_.steps > 0) entry->Iterations(flags_.steps);
    }
    const std::size_t chosen = ::benchmark::RunSpecifiedBenchmarks(this);
    ::benchmark::ClearRegisteredBenchmarks();
    return chosen;
  }

  /// False after `--benchmark_list_tests`.
  [[nodiscard]] bool began() const { return began_; }

  bool ReportContext(const Context& /*context*/) override { return began_ = true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    if (!runs.empty()) session_.output().show(index_of_.at(runs.front().run_name.function_name));
  }

 private:
  /// Google Benchmark calls this with more and more steps, and all of them count.
  void measure(::benchmark::State& state, std::size_t index) {
    constexpr std::int64_t least_steps = 9;
    const Result& result = session_.results()[index];
    const auto asked = static_cast<std::int64_t>(state.max_iterations);
    const std::int64_t steps =
        flags_.steps > 0 ? asked : std::max(asked, least_steps - std::ssize(result.times));
    if (!session_.lead(index, steps)) return state.SkipWithError(result.refusal.c_str());
    for ([[maybe_unused]] auto iteration : state) session_.step();
    for (std::int64_t done = asked; done < steps; ++done) session_.step();
    state.counters["seconds"] = result.time();
    state.counters["algbw"] = result.algbw();
    state.counters["busbw"] = result.busbw();
    state.counters["speedup"] = result.speedup();
  }

  Session& session_;
  const Flags& flags_;
  std::map<std::string, std::size_t> index_of_;
  bool began_ = false;
};

/// One rank's part in a run. Throws `Refusal` if no row was timed, and `WrongResult`.
inline void run_rank(const Choices& choices, const Flags& flags, Group& group) {
  Session session(choices, flags, group);
  double only_listed = 0;
  if (group.rank() == 0) {
    Driver driver(session, flags);
    only_listed = driver.run_all() > 0 && !driver.began() ? 1 : 0;
    session.dismiss();
  } else {
    session.follow();
  }
  group.take_largest({&only_listed, 1});
  if (only_listed != 0) return;
  const std::vector<Result>& results = session.results();
  if (std::none_of(results.begin(), results.end(), [](const Result& r) { return r.timed(); })) {
    throw Refusal("no row was timed.");
  }
  if (group.rank() == 0) session.output().finish();
  group.line_up();
  for (const Result& result : results) {
    if (!result.wrong()) continue;
    throw WrongResult(cat("the row ", result.row.name(), " is wrong: its error of ", result.error,
                          " is more than rounding explains."));
  }
}

}  // namespace gradsync::detail::bench
