#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/benchmarking/detail/baseline.hpp"
#include "gradsync/benchmarking/detail/step.hpp"

namespace gradsync::detail::bench {

/// One row's reducer and baseline, which take turns so that a change in the machine's speed falls
/// on both. It records in `result`. Every call is collective.
class Trial {
 public:
  /// Throws `Refusal` if the row cannot be built.
  Trial(const Choices& choices, Group& group, Platform& platform, Seconds backward, Result& result)
      : group_(group),
        platform_(platform),
        backward_(backward),
        result_(result),
        way_(choices.ways[result.row.way]),
        values_(choices.dtypes[result.row.dtype], group.rank(), group.size(), result.row.elements) {
    const Row& row = result.row;
    Device& device = platform.device();
    const DType dtype = choices.dtypes[row.dtype];
    precision::Any precision = row.make_precision(choices);
    bucketing::Any bucketing = row.make_bucketing(choices);
    const DType accumulation = precision.accumulation_type(dtype);
    result.sharded = bucketing.sharded();
    result.baseline = platform.baseline_name();
    if (!row.wire.empty() && choices.wires[row.wire].rounding >= 0) {
      const double rounding = std::max(choices.wires[row.wire].rounding, rounding_of(accumulation));
      result.tolerance = 4 * rounding * std::sqrt(group.size());
    }

    std::vector<Parameter> parameters = *row.model;
    const auto allocate = [&](std::size_t bytes) { return device.allocate(bytes); };
    all_or_none(group, [&] {
      baseline_.emplace(group, platform, parameters, accumulation,
                        way_ == Way::add || way_ == Way::slot);
      gradients_ = Tensors(parameters, dtype, device.memory(), 64, allocate);
      if (way_ == Way::own) own_ = Tensors(parameters, accumulation, device.memory(), 1, allocate);
    });
    if (way_ == Way::own) device.transfer(zeroing(own_.flat()), {});
    platform.synchronize();
    for (ParamId id = 0; id < parameters.size(); ++id) {
      parameters[id].dtype = dtype;
      parameters[id].memory = device.memory();
      if (way_ == Way::own) parameters[id].gradient = own_[id].data;
    }
    const auto& connect = choices.backends[row.backend].connect;
    backend::Any backend = connect ? connect(group.rank(), group.size()) : group.connect();
    refuse_if_any(group,
                  backend.rank() == group.rank() && backend.size() == group.size()
                      ? ""
                      : cat("the backend is rank ", backend.rank(), " of ", backend.size(),
                            " on the benchmark's rank ", group.rank(), " of ", group.size(), "."));
    all_or_none(group, [&] {
      reducer_.emplace(std::move(parameters), std::move(backend), Options(), std::move(bucketing),
                       std::move(precision), choices.unused_policies[row.unused]());
    });
  }

  /// Fills the gradients, takes three steps, judges the last, and tunes the baseline unless
  /// `baseline_slice` is set.
  void warm_up(const std::function<void()>& after_step) {
    std::size_t first = 0;
    for (ParamId id = 0; id < gradients_.size(); first += gradients_[id++].count) {
      values_.fill(platform_.device(), gradients_[id], first);
    }
    for (int step = 0; step < 3; ++step) {
      timed_step(*reducer_, group_, platform_, gradients_, way_, backward_);
      after_step();
    }
    result_.error = error();
    result_.buckets = reducer_->plan().size();
    if (result_.baseline_slice == 0) {
      result_.baseline_slice = baseline_->best_slice(gradients_, after_step);
    }
    baseline_->step(gradients_, result_.baseline_slice);
    result_.baseline_error = baseline_->error(values_);
  }

  void take_turns() {
    const double baseline = baseline_->step(gradients_, result_.baseline_slice);
    const StepTimes times = timed_step(*reducer_, group_, platform_, gradients_, way_, backward_);
    std::array sample{times.in_calls, times.in_finish, baseline,
                      static_cast<double>(reducer_->report().bytes_sent)};
    group_.take_largest(sample);
    result_.times.push_back(sample[0]);
    result_.exposed.push_back(sample[1]);
    result_.baseline_times.push_back(sample[2]);
    result_.bytes_sent.push_back(sample[3]);
  }

 private:
  static double rounding_of(DType dtype) {
    if (dtype == DType::bf16) return 0x1p-8;
    if (dtype == DType::f16) return 0x1p-11;
    return dtype == DType::f32 ? 0x1p-24 : 0x1p-52;
  }

  double error() {
    Distance distance;
    std::size_t first = 0;
    for (ParamId id = 0; id < gradients_.size(); first += gradients_[id++].count) {
      values_.compare(platform_.device(), reducer_->gradient(id),
                      first + reducer_->shard(id).offset, 1, distance);
      if (reducer_->gradient(id).count != reducer_->shard(id).count) distance.difference = INFINITY;
    }
    if (result_.sharded) distance = over_all_shards(distance);
    double error = distance.relative();
    group_.take_largest({&error, 1});
    return error;
  }

  /// A shard alone may be one element whose terms cancel, so that any rounding looks wrong.
  Distance over_all_shards(Distance mine) {
    std::vector<double> by_rank(2 * static_cast<std::size_t>(group_.size()));
    const std::size_t own = 2 * static_cast<std::size_t>(group_.rank());
    by_rank[own] = std::isnan(mine.difference) ? INFINITY : mine.difference;
    by_rank[own + 1] = mine.reference;
    group_.take_largest(by_rank);
    Distance all;
    for (std::size_t i = 0; i < by_rank.size(); i += 2) {
      all.difference += by_rank[i];
      all.reference += by_rank[i + 1];
    }
    return all;
  }

  Group& group_;
  Platform& platform_;
  Seconds backward_;
  Result& result_;
  Way way_;
  Values values_;
  Tensors gradients_;
  Tensors own_;
  std::optional<Baseline> baseline_;
  std::optional<Reducer<bucketing::Any, precision::Any, unused::Any, backend::Any>> reducer_;
};

}  // namespace gradsync::detail::bench
