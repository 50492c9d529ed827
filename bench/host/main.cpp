// Every rank runs the same benchmarks for a fixed number of iterations, and rank 0 reports.

#include <iostream>

#include "contest.hpp"

int main(int argc, char** argv) try {
  const gradsync::backend::MpiSession session;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::SetDefaultTimeUnit(benchmark::kMillisecond);
  benchmark::ConsoleReporter reporter(benchmark::ConsoleReporter::OO_None);
  std::ostream nowhere(nullptr);
  if (bench::world_rank() != 0) {
    reporter.SetOutputStream(&nowhere);
    reporter.SetErrorStream(&nowhere);
  }
  benchmark::RunSpecifiedBenchmarks(&reporter);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "benchmark failed: " << error.what() << '\n';
  return 1;
}
