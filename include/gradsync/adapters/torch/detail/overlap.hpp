#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/launch_order.hpp"
#include "gradsync/adapters/torch/detail/settings.hpp"

namespace gradsync::detail::autograd {

/// Launches buckets while backward runs, and says why if it does not. Buckets on a private channel
/// of the CPU leave as soon as they are ready. All others keep to a `LaunchOrder`.
class Overlap {
 public:
  Overlap(ReducerBase& reducer, at::Device device, const Settings& settings, std::uint64_t age)
      : reducer_(reducer),
        whole_(settings.whole_buckets.get()),
        profiler_(settings.profiler.get()),
        wanted_(settings.options.launch == Launch::automatic),
        warns_(wanted_ || settings.warns_of_manual_launch) {
    if (whole_ != nullptr) whole_->attach(reducer);
    if (reducer.size() == 1 || (device.is_cpu() && !settings.shares_its_channel)) return;
    std::vector<int> ranks = settings.ranks;
    if (ranks.empty()) {
      ranks.resize(static_cast<std::size_t>(reducer.size()));
      std::iota(ranks.begin(), ranks.end(), 0);
    }
    order_.emplace(reducer, device, age, std::move(ranks), wanted_, whole_);
  }

  [[nodiscard]] bool ordered() const noexcept { return order_.has_value(); }

  // `LaunchOrder` has the contracts of these.

  void begin_step(bool has_pass) {
    if (profiler_ != nullptr) profiler_->begin_step();
    if (whole_ != nullptr) whole_->begin_step(has_pass);
    if (order_) order_->begin_step(has_pass);
  }

  void note_coming(ParamId id) {
    if (whole_ != nullptr) whole_->note_coming(id);
    if (order_) order_->note_coming(id);
  }

  void note_arrival(ParamId id) {
    if (whole_ != nullptr) whole_->note_arrival(id);
    if (order_) {
      order_->note_arrival(id);
    } else if (wanted_ && whole_ == nullptr) {  // one rank has nothing to gain by the risk
      reducer_.launch_ready();
    }
  }

  void note_open_to_the_end(ParamId id) {
    if (order_) order_->note_open_to_the_end(id);
  }

  std::optional<ParamId> end_pass() {
    if (whole_ != nullptr) whole_->end_pass();
    return order_ ? order_->end_pass() : std::nullopt;
  }

  std::uint32_t before_finish() { return order_ ? order_->before_finish() : 0; }

  void leave() noexcept {
    if (order_) order_->leave();
  }

  void after_step(const StepReport& report, std::uint32_t flags) {
    if (profiler_ != nullptr) profiler_->end_step();
    off_because_ = wanted_ ? nullptr : no_overlap::unwanted;
    if (order_) off_because_ = order_->after_step(report, flags);
    if (!warns_ || off_because_ == nullptr || off_because_ == no_overlap::learning) return;
    warns_ = false;
    AdapterAccess(reducer_).channel().warn(cat("step ", report.step,
                                               ": buckets wait for the end of backward, because ",
                                               off_because_, "."));
  }

  /// Why the last step's buckets waited for the end of backward, or null.
  [[nodiscard]] const char* off_because() const noexcept { return off_because_; }

 private:
  ReducerBase& reducer_;
  WholeBuckets* whole_;
  StepProfiler* profiler_;
  bool wanted_;
  bool warns_;
  std::optional<LaunchOrder> order_;
  const char* off_because_ = nullptr;
};

}  // namespace gradsync::detail::autograd
