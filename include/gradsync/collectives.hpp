#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "gradsync/channel.hpp"
#include "gradsync/core/metric.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {

/// Small collectives for the rest of a training loop: a validation loss, a seed, a checkpoint's
/// barrier. They have a reducer's deadlines and errors, and work on host memory on every backend.
///
/// Every rank makes the same calls in the same order, from one thread at a time. Ranks that differ
/// in the call, its length or its root get a `MismatchError`. A number of each step is cheaper as a
/// `Metric`, which also works while some ranks are in `join`.
class Collectives {
 public:
  /// On the reducer's connections, between its steps. A failure here is the reducer's too.
  explicit Collectives(ReducerBase& reducer) noexcept : core_(detail::Access::core(reducer)) {}

  /// Collective. On a backend of their own, they may be called at any point of a step.
  explicit Collectives(backend::Any backend, WaitOptions wait = {});

  /// Replaces each value with its combination over the ranks. Whole numbers are exact up to 2^53.
  void all_reduce(std::span<double> values, Combine how);

  [[nodiscard]] double sum(double value) { return combined(value, Combine::sum); }
  [[nodiscard]] double mean(double value) { return combined(value, Combine::mean); }
  [[nodiscard]] double min(double value) { return combined(value, Combine::min); }
  [[nodiscard]] double max(double value) { return combined(value, Combine::max); }

  /// Copies the root's bytes to every rank.
  void broadcast(View values, int root = 0);

  /// Returns once every rank has called it. It does not wait for work that is queued on a GPU.
  void barrier();

 private:
  double combined(double value, Combine how) {
    all_reduce({&value, 1}, how);
    return value;
  }

  template <class Work>
  void on_channel(const char* call, Work work);

  std::weak_ptr<detail::ReducerCore> core_;
  std::unique_ptr<backend::Channel> own_channel_;
  std::vector<std::uint64_t> words_;
};

}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/collectives-inl.hpp"
#endif
