#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "gradsync/detail/optimizer/load_plan.hpp"
#include "gradsync/detail/optimizer/step_counts.hpp"
#include "gradsync/detail/reducer/reducer_core.hpp"

namespace gradsync::detail {

/// The calls that show, save and load an optimizer's state. `ShardedOptimizer` has the contracts.
class StateAccess {
 public:
  StateAccess(ReducerCore::Lasting reducer, const std::vector<std::string>& names,
              ShardStates& states, StepCounts& counts)
      : reducer_(reducer), model_(reducer.model), names_(names), states_(states), counts_(counts) {}

  std::uint64_t step_count(ParamId id, Stream stream) {
    const auto lock = reducer_.state.enter(id, "step_count", Phase::idle);
    wait_for(stream);
    return static_cast<std::uint64_t>(counts_.read(stream)[id]);
  }

  View array(ParamId id, std::string_view name, Stream stream) {
    const auto lock = reducer_.state.enter(id, "the optimizer's state", Phase::idle);
    const auto index = static_cast<std::size_t>(std::ranges::find(names_, name) - names_.begin());
    if (index == names_.size() && name != master_name) {
      throw UsageError(cat("the optimizer has no state named ", quote(name), ". It has [",
                           name_list(names_), "] and ", quote(master_name), "."));
    }
    reducer_.streams.hand_to(stream);
    if (name == master_name) refresh_masters(id, id + 1, stream);
    if (index < states_.arrays(id).size()) return states_.arrays(id)[index];
    return {nullptr, 0, state_type(model_.dtype(id)), model_.memory()};
  }

  std::vector<std::byte> save(Stream stream) {
    const auto lock = reducer_.state.enter("the optimizer's save", Phase::idle);
    wait_for(stream);
    refresh_masters(0, model_.size(), stream);
    const std::span<const double> counts = counts_.read(stream);
    SavedShards saved{names_, same_bits<std::uint64_t>(counts.back())};
    for (ParamId id = 0; id < model_.size(); ++id) {
      SavedShard& one = saved.parameters.emplace_back(
          SavedShard{model_[id].name, model_[id].shape, std::string(name_of(model_.dtype(id))),
                     static_cast<std::uint64_t>(counts[id]), states_.provided(id),
                     states_.shard(id).offset, states_.shard(id).count});
      for (const View& array : states_.arrays(id)) {
        one.arrays.push_back({array.reinterpret(DType::u8)});
      }
    }
    return saved.encode(reducer_.channel.device(), stream);
  }

  /// Collective.
  void load(std::span<const std::span<const std::byte>> parts, Stream stream) {
    const auto lock = reducer_.state.enter("the optimizer's load", Phase::idle);
    wait_for(stream);
    std::optional<LoadPlan> plan;
    run_or_throw_on_all(reducer_.channel, [&] { plan.emplace(parts, model_, states_, names_); });
    if (!all_agree(reducer_.channel, plan->identity())) {
      const Disagreement found(reducer_.channel, plan->identity());
      throw UsageError(cat("the optimizer's state on ", rank_list(found.others),
                           " is from another step or another run than that on rank 0."),
                       {.ranks = found.others});
    }
    std::vector<ParamId> lacking;
    std::vector<ParamId> unsaved;
    for (ParamId id = 0; id < model_.size(); ++id) {
      if (plan->has_state(id) && !states_.provided(id)) lacking.push_back(id);
      if (!plan->has_state(id)) unsaved.push_back(id);
    }
    states_.provide(lacking, stream);
    reducer_.channel.fail_if_throws([&] {
      states_.reset(unsaved, stream);
      counts_.write(plan->counts(), stream);
      for (ParamId id = 0; id < model_.size(); ++id) {
        if (!plan->has_state(id)) continue;
        for (const LoadPlan::Range& range : plan->ranges(id)) copy_in(id, range, stream);
      }
    });
  }

 private:
  /// Under the deadline, which a plain wait for `stream` would not have.
  void wait_for(Stream stream) {
    reducer_.state.label("the optimizer's state");
    reducer_.streams.communicate(stream, [&] { reducer_.channel.drain(); });
  }

  void refresh_masters(ParamId first, ParamId end, Stream stream) {
    std::vector<Transfer> pairs;
    for (ParamId id = first; id < end; ++id) {
      if (states_.master(id).count > 0) pairs.push_back({states_.master(id), states_.values(id)});
    }
    states_.refresh(pairs, stream);
  }

  void copy_in(ParamId id, const LoadPlan::Range& range, Stream stream) {
    const Shard own = states_.shard(id);
    const std::size_t begin = std::max(own.offset, range.offset);
    const std::size_t count = std::min(own.offset + own.count, range.offset + range.count) - begin;
    for (std::size_t i = 0; i < range.arrays.size(); ++i) {
      const View to = states_.arrays(id)[i].slice(begin - own.offset, count);
      const ConstView from = range.arrays[i].bytes.reinterpret(to.dtype);
      reducer_.channel.device().write(to, from.slice(begin - range.offset, count).data, stream);
    }
  }

  ReducerCore::Lasting reducer_;
  const Model& model_;
  const std::vector<std::string>& names_;
  ShardStates& states_;
  StepCounts& counts_;
};

}  // namespace gradsync::detail
