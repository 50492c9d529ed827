#pragma once

#include <benchmark/benchmark.h>
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gradient_set.hpp"
#include "gradsync/backend/mpi.hpp"
#include "gradsync/backend/shared_memory.hpp"
#include "gradsync/gradsync.hpp"

namespace bench {

using AnyReducer = Reducer<bucketing::Any, precision::Any, unused::Any, backend::Any>;

inline backend::Any shared_memory() { return backend::SharedMemory(backend::Mpi()); }

inline int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

/// What this rank contributes to every element, and the mean of that over the ranks.
inline float own_value() { return static_cast<float>(world_rank() + 1); }
inline float mean_value() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return static_cast<float>(size + 1) / 2;
}

/// A contender that computes the wrong thing is not timed. The tolerance is for the 8-bit wire.
inline void require_value(ConstView view, float expected) {
  if (view.count == 0) return;
  for (const std::size_t index : {std::size_t{0}, view.count / 2, view.count - 1}) {
    float found = 0;
    host_device().transfer({View(&found, 1), view.slice(index, 1)}, {});
    if (!(std::abs(found - expected) <= 0.01F * expected)) {
      throw std::runtime_error(detail::cat("a result is ", found, " and not ", expected));
    }
  }
}

template <class Work>
double seconds_of(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return Seconds(std::chrono::steady_clock::now() - start).count();
}

/// The same, from a common start.
template <class Work>
double seconds_together(Work work) {
  MPI_Barrier(MPI_COMM_WORLD);
  return seconds_of(work);
}

inline double slowest(double seconds) {
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

/// Appends a figure to the file that run.sh makes its table from.
inline void record(const std::string& key, const std::string& set, double value) {
  const char* path = std::getenv("GRADSYNC_BENCH_FIGURES");
  if (path == nullptr || world_rank() != 0) return;
  std::ofstream(path, std::ios::app) << key << ' ' << set << ' ' << value << '\n';
}

/// Contenders that take turns, so that a change in the machine's speed falls on all alike. One
/// iteration of the benchmark is a turn of each, and a turn counts as its slowest rank's time.
class Contest {
 public:
  explicit Contest(std::string set) : set_(std::move(set)) {}

  /// `turn` returns the seconds that count.
  void enter(std::string name, std::function<double()> turn) {
    contenders_.emplace_back(std::move(name), std::move(turn));
  }

  void run(benchmark::State& state) {
    constexpr int warm_up = 3;
    for (int round = 0; round < warm_up; ++round) {
      for (auto& contender : contenders_) contender.second();
    }
    for ([[maybe_unused]] auto iteration : state) {
      for (auto& [name, turn] : contenders_) times_[name].push_back(slowest(turn()));
    }
    for (const auto& [name, times] : times_) {
      state.counters[name + "_ms"] = 1e3 * median(times);
      record("ms." + name, set_, 1e3 * median(times));
    }
  }

  /// Records the median, over the rounds, of one contender's time over another's.
  void compare(const std::string& key, const std::string& above, const std::string& below) const {
    std::vector<double> ratios = times_.at(above);
    for (std::size_t i = 0; i < ratios.size(); ++i) ratios[i] /= times_.at(below)[i];
    record(key, set_, median(ratios));
  }

  static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
  }

 private:
  std::string set_;
  std::vector<std::pair<std::string, std::function<double()>>> contenders_;
  std::map<std::string, std::vector<double>> times_;
};

/// One step in which each gradient is handed over, in the order of a backward pass. `after` is
/// timed with it.
inline double handed_over_step(
    ReducerBase& reducer, const Tensors& gradients, const std::function<void()>& after = [] {}) {
  const double seconds = seconds_together([&] {
    reducer.clear();
    for (ParamId id = gradients.size(); id-- > 0;) reducer.add(id, gradients[id]);
    reducer.finish();
    after();
  });
  for (ParamId id = 0; id < gradients.size(); ++id)
    require_value(reducer.gradient(id), mean_value());
  return seconds;
}

}  // namespace bench
