#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "gradsync/bucketing/sharded.hpp"
#include "gradsync/checkpoint.hpp"
#include "gradsync/device/element.hpp"
#include "gradsync/testing/detail/examiner.hpp"
#include "gradsync/testing/detail/probe.hpp"

namespace gradsync::detail {

/// One rank of a reducer around the precision policy that is being checked. Each rank has the same
/// gradient in every step, so that with error feedback the average over the steps converges.
class WireTrial {
 public:
  enum class Input : std::uint8_t { usual, zeros, one_nan, nan_with_no_weight };

  struct Setting {
    Reduction reduction = Reduction::mean;
    bool sharded = false;
    bool every_dtype = false;
    bool matrices = false;
    bool last_frozen = false;
  };

  WireTrial(precision::Any precision, backend::Any backend, Setting setting, Seconds deadline)
      : setting_(setting),
        device_(backend.device()),
        reducer_(model(setting), std::move(backend),
                 {.reduction = setting.reduction, .wait = {deadline, 2 * deadline}},
                 buckets(setting), std::move(precision)),
        memory_(device_.allocate(longest * sizeof(double))),
        totals_(reducer_.parameters().size()) {
    if (setting.last_frozen) frozen_ = totals_.size() - 1;
  }

  /// Whether the wire keeps state for any parameter that a trial can have.
  static bool gives_state(const wire::Any& wire) {
    const auto has_state = [&](const Parameter& one) { return wire.state_shape(one).count > 0; };
    return std::ranges::any_of(model({.every_dtype = true}), has_state) ||
           std::ranges::any_of(model({.matrices = true}), has_state);
  }

  /// Collective. Returns whether the result is finite.
  bool step(Input input = Input::usual) {
    const bool odd_one = reducer_.rank() == reducer_.size() - 1;
    const bool nan = odd_one && input >= Input::one_nan;
    reducer_.clear();
    reducer_.set_weight(nan && input != Input::one_nan ? 0 : weight(reducer_.rank()));
    contribute(input == Input::zeros ? 0 : 1, nan);
    reducer_.finish();
    const Norm norm = reducer_.norm();
    last_norm_ = norm.value;
    if (input == Input::usual) note_result();
    return norm.finite;
  }

  /// Collective: a step with `factor` times the usual gradients, which one rank abandons when all
  /// its buckets have left.
  void dropped_step(double factor) {
    reducer_.clear();
    contribute(factor, false);
    reducer_.launch(reducer_.plan().size());
    reducer_.rank() == reducer_.size() - 1 ? reducer_.abandon() : reducer_.finish();
  }

  /// Collective: takes the first bucket's parameter out of the plan, so that every bucket moves.
  void change_plan() {
    frozen_ = totals_.size() - 1;
    reducer_.set_frozen(frozen_, true);
    (void)step();
    totals_.assign(totals_.size(), {});
    steps_ = 0;
  }

  [[nodiscard]] ReducerBase& reducer() noexcept { return reducer_; }
  [[nodiscard]] int ranks() const noexcept { return reducer_.size(); }
  [[nodiscard]] double last_norm() const noexcept { return last_norm_; }
  void restart_digest() noexcept { digest_ = {}; }
  /// Of every result's bits.
  [[nodiscard]] std::uint64_t digest() const noexcept { return digest_.value(); }

  /// The average result's distance from the true one, relative to that one's norm: the largest over
  /// the parameters, or over this rank's shards of them.
  [[nodiscard]] double error() const {
    double largest = 0;
    for (ParamId id = 0; id < totals_.size(); ++id) {
      double off = 0;
      double size = 0;
      for (std::size_t i = 0; i < totals_[id].size(); ++i) {
        const double wanted = expected(id, reducer_.shard(id).offset + i);
        off += std::pow((totals_[id][i] / static_cast<double>(steps_)) - wanted, 2);
        size += wanted * wanted;
      }
      if (!is_finite(off)) return std::numeric_limits<double>::max();
      if (size > 0) largest = std::max(largest, std::sqrt(off / size));
    }
    return largest;
  }

 private:
  static constexpr std::size_t longest = 1300;

  // The lengths are off every alignment. The third tensor is split over two buckets.
  static std::vector<Parameter> model(Setting setting) {
    std::vector<Parameter> model{{"a", {9, 7}}, {"b", {1}}, {"c", {65, 20}}, {"d", {131}}};
    if (setting.matrices) {
      model = {{"tall", {40, 12}},         {"wide", {12, 40}}, {"split", {26, 50}},
               {"square", {16, 16}},       {"row", {1, 33}},   {"column", {33, 1}},
               {"filters", {12, 5, 3, 3}}, {"scalar", {}}};
    }
    for (const DType dtype : {DType::f64, DType::f16, DType::bf16}) {
      if (setting.every_dtype) model.push_back({cat(name_of(dtype)), {11, 9}, dtype});
    }
    model.push_back({.name = "last", .shape = {50}, .frozen = setting.last_frozen});
    return model;
  }

  static bucketing::Any buckets(Setting setting) {
    const bucketing::BySize inner{2560, 256};
    if (!setting.sharded) return inner;
    return bucketing::Sharded{inner};
  }

  // Exact in every dtype. The ranks agree on an element's sign, so that no true result is near zero
  // and relative errors mean something even for one element.
  static double element(int rank, ParamId id, std::size_t i) {
    const double size = static_cast<double>(32 + draw(96, rank, id, i)) / 64;
    return draw(2, id, i) == 0 ? size : -size;
  }

  [[nodiscard]] double weight(int rank) const noexcept {
    return setting_.reduction == Reduction::weighted_mean ? 1 + (7 * (rank % 3)) : 1;
  }

  [[nodiscard]] double expected(ParamId id, std::size_t i) const {
    double sum = 0;
    double total_weight = 0;
    for (int rank = 0; rank < ranks(); ++rank) {
      sum += weight(rank) * element(rank, id, i);
      total_weight += weight(rank);
    }
    return setting_.reduction == Reduction::sum ? sum : sum / total_weight;
  }

  void contribute(double factor, bool nan) {
    for (ParamId id = 0; id < totals_.size(); ++id) {
      const Parameter& parameter = reducer_.parameters()[id];
      if (id == frozen_) continue;
      Numbers numbers(parameter.count());
      for (std::size_t i = 0; factor != 0 && i < numbers.size(); ++i) {
        numbers[i] = factor * element(reducer_.rank(), id, i);
      }
      if (nan && id == 2) numbers[5] = std::numeric_limits<double>::quiet_NaN();
      const View view(memory_.get(), numbers.size(), parameter.dtype, device_.memory());
      put(device_, {}, view, numbers);
      reducer_.add(id, view);
    }
  }

  void note_result() {
    ++steps_;
    for (ParamId id = 0; id < totals_.size(); ++id) {
      const Numbers got = get(device_, {}, reducer_.gradient(id));
      add_numbers(digest_, got);
      totals_[id].resize(got.size());
      for (std::size_t i = 0; i < got.size(); ++i) totals_[id][i] += got[i];
    }
  }

  Setting setting_;
  Device& device_;
  Reducer<bucketing::Any, precision::Any, unused::Any, backend::Any> reducer_;
  Buffer memory_;
  std::vector<Numbers> totals_;
  std::size_t steps_ = 0;
  ParamId frozen_ = ~ParamId{0};
  double last_norm_ = 0;
  Hash digest_;
};

/// A backend with its optional collectives taken away.
struct WithoutSlices : backend::Any {
  explicit WithoutSlices(backend::Any whole) : Any(std::move(whole)) {}
  static bool moves_slices() noexcept { return false; }
  void all_gather() = delete;
};

}  // namespace gradsync::detail
