#pragma once

// The property test, for any backend and device: each rank runs its own random schedule, and the
// result must match a float64 reference and have the same bits everywhere.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <gradsync/detail/util/hash.hpp>
#include <gradsync/gradsync.hpp>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "support/schedule.hpp"

namespace support {

using AnyReducer = Reducer<bucketing::Any, precision::Any, unused::Any, backend::Any>;

inline AnyReducer make_reducer(std::vector<Parameter> model, backend::Any backend,
                               const PropertyCase& test) {
  bucketing::Any buckets = bucketing::BySize{test.cap_bytes, 64};
  if (test.bucketing == BucketingKind::by_arrival)
    buckets = bucketing::ByArrival{test.cap_bytes, 64};
  if (test.bucketing == BucketingKind::groups) {
    buckets = bucketing::Groups{{{13}, {0, 5, 9, 7}, {4, 1, 6}}, {test.cap_bytes, 64}};
  }
  if (test.sharded) {
    buckets = bucketing::Sharded{
        buckets, test.seed % 2 == 0 ? bucketing::balanced_shards : bucketing::even_shards};
  }
  wire::Any wire;
  if (test.wire == WireKind::bf16) wire = wire::Bf16{};
  if (test.wire == WireKind::fp16) wire = wire::Fp16{};
  if (test.wire == WireKind::int8) wire = wire::Int8{};
  precision::Any sums = test.main_grad ? precision::Any(precision::MainGrad{std::move(wire)})
                                       : precision::Any(precision::Native{std::move(wire)});
  unused::Any absent = unused::KeepAbsent{0};
  if (test.unused == UnusedKind::zero_fill) absent = unused::ZeroFill{};
  if (test.unused == UnusedKind::forbid) absent = unused::Forbid{};
  const Options options{
      .reduction = test.reduction, .launch = test.launch, .wait = {.deadline = test.deadline}};
  return {std::move(model),   std::move(backend), options,
          std::move(buckets), std::move(sums),    std::move(absent)};
}

struct PropertyResult {
  std::string failure;       ///< The first wrong result, or empty.
  std::uint64_t digest = 0;  ///< Of every result's bits. It must be equal across ranks.
  std::size_t reduced = 0;   ///< Steps.
  std::size_t repairs = 0;   ///< Steps with late parameters.
  std::size_t rejected = 0;
  std::size_t abandoned = 0;
  std::size_t replans = 0;
  std::size_t overlapped = 0;  ///< Buckets launched before `finish`.
  std::size_t left_out = 0;    ///< Buckets that sent nothing.
};

/// One rank of the property test.
class PropertyRun {
 public:
  PropertyRun(backend::Any backend, const PropertyCase& test, std::vector<Stream> streams)
      : test_(test),
        streams_(std::move(streams)),
        device_(backend.device()),
        model_(allocate_model()),
        reducer_(make_reducer(model_, std::move(backend), test)),
        carried_(model_.size()),
        largest_(model_.size()) {
    for (ParamId id = 0; id < model_.size(); ++id) {
      places_.push_back(is_stable(id) ? reducer_.place(id, streams_[0]) : View());
    }
  }

  PropertyResult run() {
    for (step_ = 0; step_ < test_.steps; ++step_) {
      passes_.clear();
      for (int r = 0; r < reducer_.size(); ++r) passes_.push_back(backward_of(test_, r, step_));
      const Backward& mine = passes_[static_cast<std::size_t>(reducer_.rank())];
      reducer_.set_tag(digest_.value());  // so ranks that differ in a bit stop at the next step
      play(mine);
      bool rejected = false;
      try {
        mine.abandons ? reducer_.abandon(streams_[0]) : reducer_.finish(streams_[0]);
      } catch (const UnusedParameterError&) {
        rejected = true;
      }
      judge(rejected);
      reducer_.synchronize();
      in_flight_.clear();
      const bool carry = !test_.sharded && test_.reduction != Reduction::sum && step_ % 7 == 5;
      if (!carry) {
        reducer_.clear(streams_[0]);
        for (auto& values : carried_) values.reset();
      }
    }
    result_.digest = digest_.value();
    return result_;
  }

 private:
  std::vector<Parameter> allocate_model() {
    std::vector<Parameter> model = property_model(test_.seed);
    for (Parameter& parameter : model) {
      values_.push_back(device_.allocate((parameter.count() * 8) + 8));
      parameter.data = values_.back().get();
      parameter.memory = device_.memory();
    }
    return model;
  }

  /// A gradient that is not 16-byte aligned, and is still being produced on `stream`.
  std::pair<View, Buffer> produce(const Backward::Arrival& arrival, Stream stream) {
    const Parameter& parameter = model_[arrival.id];
    Numbers numbers = random_numbers(parameter.count(), parameter.dtype, arrival.values);
    const auto fresh = [&](std::size_t offset) {
      const Buffer buffer = device_.allocate(numbers.bytes.size() + 64);
      const View all(buffer.get(), 0, parameter.dtype, device_.memory());
      return std::pair(all.slice(offset, parameter.count()), buffer);
    };
    const auto [staged, staged_memory] = fresh(0);
    auto gradient = fresh(arrival.values % 3);
    device_.write(staged, numbers.bytes.data(), Stream());
    device_.transfer({gradient.first, staged}, stream);
    in_flight_.push_back(staged_memory);
    return gradient;
  }

  void play(const Backward& backward) {
    Random random(test_.seed, 1000 + static_cast<std::uint64_t>(reducer_.rank()), step_);
    reducer_.set_weight(backward.weight);
    std::vector<std::size_t> left;
    for (ParamId id = 0; id < model_.size(); ++id) {
      left.push_back(backward.count(id));
      if (is_stable(id) && left[id] == 0) reducer_.skip(id);
      if (!is_stable(id) && random.chance(4)) {  // right or wrong
        reducer_.expect(id, static_cast<std::uint32_t>(random.below(3)));
      }
    }
    for (const auto& batch : backward.micro_batches) {
      // Micro-batches must also work when the reducer is not told of them.
      reducer_.set_accumulating(&batch != &backward.micro_batches.back() && step_ % 3 != 0);
      for (const Backward::Arrival& arrival : batch) {
        contribute(arrival, --left[arrival.id] == 0, random);
        if (test_.launch == Launch::manual && random.chance(30)) reducer_.launch_ready();
        if (test_.chaos && random.below(300) == 0) {
          std::this_thread::sleep_for(std::chrono::microseconds(random.below(1500)));
        }
      }
    }
  }

  void contribute(const Backward::Arrival& arrival, bool last, Random& random) {
    const ParamId id = arrival.id;
    const Stream stream = streams_[is_stable(id) ? 0 : random.below(streams_.size())];
    auto [gradient, memory] = produce(arrival, stream);
    if (!is_stable(id) && random.chance(50)) {
      reducer_.add(id, gradient, stream, std::move(memory));
      return;
    }
    in_flight_.push_back(memory);
    if (is_stable(id)) {
      device_.transfer({places_[id], gradient, 1, true}, stream);
      if (last && random.chance(85)) reducer_.declare_final(id, stream);
    } else if (random.chance(50)) {
      reducer_.add(id, gradient, stream);
    } else {
      Slot slot = reducer_.slot(id, stream);
      device_.transfer({slot.view(), gradient, 1, !slot.overwrite()}, stream);
      slot.commit();
    }
  }

  template <class... Words>
  void require(bool holds, const Words&... words) {
    if (holds || !result_.failure.empty()) return;
    result_.failure = detail::cat("seed ", test_.seed, ", step ", step_, ", rank ", reducer_.rank(),
                                  " of ", reducer_.size(), ": ", words...);
  }

  [[nodiscard]] bool contributes(const Backward& pass, ParamId id) const {
    return pass.weight > 0 && (pass.count(id) > 0 || carried_[id]);
  }

  void judge(bool rejected) {
    double total = 0;
    bool abandoned = false;
    bool missing = false;
    for (const Backward& pass : passes_) {
      total += pass.weight;
      abandoned = abandoned || pass.abandons;
      for (ParamId id = 0; id < model_.size(); ++id) {
        missing = missing || (pass.weight > 0 && !contributes(pass, id) && id != frozen_at_first);
      }
    }
    const StepReport& report = reducer_.report();
    const bool forbidden = test_.unused == UnusedKind::forbid && missing && !abandoned;
    const bool reduced = !abandoned && !forbidden && total > 0;
    require(rejected == forbidden, "the step was ", rejected ? "rejected" : "not rejected");
    require((report.outcome == Outcome::reduced) == reduced, "the outcome is wrong");
    require(!reduced || report.total_weight == total, "the total weight is ", report.total_weight);
    result_.reduced += reduced ? 1 : 0;
    result_.rejected += rejected ? 1 : 0;
    result_.abandoned += abandoned ? 1 : 0;
    result_.repairs += report.late.empty() ? 0 : 1;
    result_.replans += report.replanned ? 1 : 0;
    for (const BucketReport& bucket : report.buckets) {
      result_.overlapped += bucket.overlapped ? 1 : 0;
      result_.left_out += bucket.time == Seconds::zero() ? 1 : 0;
    }

    for (ParamId id = 0; id < model_.size(); ++id) {
      const bool used = std::any_of(passes_.begin(), passes_.end(),
                                    [&](const Backward& pass) { return contributes(pass, id); });
      // Whether the frozen one is filled depends on whether it has thawed, so either is right.
      const bool filled = test_.unused == UnusedKind::zero_fill &&
                          (id != frozen_at_first || reducer_.has_gradient(id));
      const bool present = reduced && (used || filled);
      require(reducer_.has_gradient(id) == present, model_[id].name,
              present ? " is absent" : " is present");
      if (present && reducer_.has_gradient(id)) {
        compare(id, test_.reduction == Reduction::sum ? 1 : total);
      } else {
        carried_[id].reset();
      }
    }
    if (test_.sharded) digest_gathered();
  }

  static double epsilon(DType dtype) {
    return dtype == DType::f64   ? 0x1p-53
           : dtype == DType::f32 ? 0x1p-24
           : dtype == DType::f16 ? 0x1p-11
                                 : 0x1p-8;
  }

  void compare(ParamId id, double divisor) {
    const Parameter& parameter = model_[id];
    ReferenceSum want(parameter.count());
    if (carried_[id]) want.add(*carried_[id], 1);
    double roundings = 4 + static_cast<double>(passes_.size());
    std::size_t most = 0;
    for (const Backward& pass : passes_) {
      most = std::max(most, pass.count(id));
      for (const auto& batch : pass.micro_batches) {
        for (const Backward::Arrival& arrival : batch) {
          if (arrival.id != id) continue;
          want.add(random_numbers(parameter.count(), parameter.dtype, arrival.values),
                   pass.weight / divisor);
        }
      }
    }
    roundings += static_cast<double>(most);

    const View view = reducer_.gradient(id);
    const Shard shard = reducer_.shard(id);
    require(view.count == shard.count, parameter.name, " has a gradient of the wrong size");
    Numbers got(view.count, view.dtype);
    device_.read(got.bytes.data(), view, streams_[0]);
    largest_[id] = std::max(largest_[id], want.largest_magnitude());
    double relative = roundings * epsilon(view.dtype);
    double absolute = view.dtype == DType::f16 ? 1e-6 : 0;
    if (test_.wire == WireKind::bf16) relative += 2.1 * epsilon(DType::bf16);
    if (test_.wire == WireKind::fp16) relative += 2.1 * epsilon(DType::f16);
    // Half a code out and half a code back, in this step and from the last one's residual.
    if (test_.wire == WireKind::int8) absolute += 3 * largest_[id] / 127;
    if (const auto wrong = want.first_wrong(got, shard.offset, relative, absolute)) {
      const std::size_t at = shard.offset + *wrong;
      require(false, parameter.name, "[", at, "] is ", got[*wrong], ", not ", want.values[at]);
    }
    if (!test_.sharded) add_to_digest(got);
    carried_[id] = std::move(got);
  }

  /// Each rank has other elements, so they become the parameters' values and are gathered.
  void digest_gathered() {
    for (ParamId id = 0; id < model_.size(); ++id) {
      const Shard shard = reducer_.shard(id);
      device_.transfer(zeroing(model_[id].values()), streams_[0]);
      if (!reducer_.has_gradient(id)) continue;
      device_.transfer(
          {model_[id].values().slice(shard.offset, shard.count), reducer_.gradient(id)},
          streams_[0]);
    }
    reducer_.all_gather_parameters(streams_[0]);
    for (const Parameter& parameter : model_) {
      Numbers values(parameter.count(), parameter.dtype);
      device_.read(values.bytes.data(), parameter.values(), streams_[0]);
      add_to_digest(values);
    }
  }

  void add_to_digest(const Numbers& numbers) {
    digest_.add({reinterpret_cast<const char*>(numbers.bytes.data()), numbers.bytes.size()});
  }

  PropertyCase test_;
  std::vector<Stream> streams_;
  Device& device_;
  std::vector<Buffer> values_;
  std::vector<Buffer> in_flight_;
  std::vector<Parameter> model_;
  AnyReducer reducer_;
  std::vector<View> places_;
  std::vector<std::optional<Numbers>> carried_;  ///< The last result, until it is cleared.
  std::vector<double> largest_;
  std::vector<Backward> passes_;
  std::size_t step_ = 0;
  detail::Hash digest_;
  PropertyResult result_;
};

/// Call it on every rank. On a GPU, contributions come on random ones of `streams`.
inline PropertyResult run_property(backend::Any backend, const PropertyCase& test,
                                   std::vector<Stream> streams = {Stream()}) {
  return PropertyRun(std::move(backend), test, std::move(streams)).run();
}

/// Every combination of the built-in policies, each with its own seed. The reduction takes turns.
inline std::vector<PropertyCase> every_combination() {
  std::vector<PropertyCase> cases;
  for (std::size_t n = 0; n < std::size_t{3} * 2 * 2 * 4 * 3; ++n) {
    Random random(n);
    cases.push_back({.seed = 100 + random.below(1'000'000),
                     .bucketing = static_cast<BucketingKind>(n % 3),
                     .sharded = n / 3 % 2 == 1,
                     .main_grad = n / 6 % 2 == 1,
                     .wire = static_cast<WireKind>(n / 12 % 4),
                     .unused = static_cast<UnusedKind>(n / 48),
                     .reduction = static_cast<Reduction>(random.below(3))});
  }
  return cases;
}

}  // namespace support
