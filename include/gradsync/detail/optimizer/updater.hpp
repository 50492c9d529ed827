#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/detail/optimizer/gather_queue.hpp"
#include "gradsync/detail/optimizer/shard_states.hpp"
#include "gradsync/detail/optimizer/step_counts.hpp"
#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/device/adamw.hpp"

namespace gradsync::detail {

/// An optimizer's step: its checks, the verdict on the norm, and the order of updates and gathers.
/// Every rank takes the same branches, since all have the same norm and know the same parameters
/// to have a gradient.
class Updater {
 public:
  Updater(ReducerCore::Lasting reducer, const UpdateRule& rule, ShardStates& states,
          StepCounts& counts, GatherQueue& gathers)
      : reducer_(reducer), rule_(rule), states_(states), counts_(counts), gathers_(gathers) {
    const std::size_t parameters = reducer.model.size();
    used_.reserve(parameters);
    shards_.reserve(parameters);
    transfers_.reserve(parameters);
  }

  void step(const UpdateOptions& options, Stream stream) {
    StepState::Lock lock = reducer_.state.enter("the optimizer's step", Phase::idle);
    GradientNorm& norm = reducer_.finalizer.norm();
    check(options, norm);
    reducer_.state.label("the optimizer's step");
    on_device(reducer_.channel, [&] { reducer_.streams.hand_to(stream); });
    if (reducer_.state.last_report().outcome != Outcome::reduced) return;
    require_same_options(options);
    find_used(stream);
    applied_ = norm.serial();
    if (used_.empty()) return;

    reducer_.channel.fail_if_throws([&] {
      UpdateContext context{options, nullptr, stream};
      if (!admit(norm, context)) return;
      // The rule may call the reducer, and should get an error rather than a deadlock.
      reducer_.state.set_updating(true);
      lock.unlock();
      const std::exception_ptr error = update_and_gather(context);
      lock.lock();
      reducer_.state.set_updating(false);
      if (error) std::rethrow_exception(error);
      reducer_.channel.throw_if_failed();
    });
  }

 private:
  void check(const UpdateOptions& options, const GradientNorm& norm) const {
    const auto require = [](const char* name, double value) {
      if (is_finite(value) && value >= 0) return;
      throw UsageError(cat(name, " is ", value, ", but must be finite and not negative."));
    };
    require("the learning rate", options.learning_rate);
    require("max_norm", options.max_norm);
    Declaration::check_loss_scale(options.loss_scale);
    norm.require_result("the optimizer's step");
    if (applied_ == norm.serial()) {
      throw UsageError("the optimizer's step was called twice after one finish.");
    }
    if (options.max_norm > 0 && norm.clipped()) {
      throw UsageError("the gradients would be clipped twice. Use either clip or max_norm.");
    }
    if (options.loss_scale == 1) return;
    if (reducer_.state.declared().loss_scale != 1) {
      throw UsageError(
          "the loss scale would be removed twice. Give it either to set_loss_scale or to the "
          "optimizer's step.");
    }
    if (norm.clipped()) {
      throw UsageError("clip did not know of the loss scale. Use the optimizer's max_norm.");
    }
    if (reducer_.schedule.wire_memory().any()) {
      throw UsageError(
          "this wire keeps state from step to step, so it must know the loss scale. Give that to "
          "set_loss_scale, and not to the optimizer's step.");
    }
  }

  /// With other options on one rank, the replicas would stay equal and hide the mistake.
  void require_same_options(const UpdateOptions& options) {
    const std::array bits{same_bits<std::uint64_t>(options.learning_rate),
                          same_bits<std::uint64_t>(options.max_norm),
                          same_bits<std::uint64_t>(options.loss_scale)};
    const std::uint64_t hash = Hash().add(bits[0]).add(bits[1]).add(bits[2]).value();
    if (reducer_.channel.size() == 1 || all_agree(reducer_.channel, hash)) return;
    const Disagreement found(reducer_.channel, hash);
    const std::string mine = cat("the learning rate ", options.learning_rate, ", max_norm ",
                                 options.max_norm, " and the loss scale ", options.loss_scale);
    const std::string ours = broadcast_text(reducer_.channel, 0, mine);
    const std::string theirs = broadcast_text(reducer_.channel, found.others.front(), mine);
    const std::uint64_t step = reducer_.state.last_report().step;
    reducer_.channel.fail_together(
        MismatchError(cat("step ", step, ": the optimizer's step has ", ours, " on rank 0, but ",
                          theirs, " on rank ", found.others.front(), ". Give every rank the same."),
                      {step, found.others}));
  }

  /// Lists the parameters that have a gradient, and gives state to those that were frozen.
  void find_used(Stream stream) {
    used_.clear();
    std::vector<ParamId> without_state;
    for (ParamId id = 0; id < reducer_.model.size(); ++id) {
      if (!reducer_.local[id].filled()) continue;
      used_.push_back(id);
      if (!states_.provided(id)) without_state.push_back(id);
    }
    states_.provide(without_state, stream);
  }

  /// Measures the norm and counts the update. False if the host knows that the norm is not finite.
  bool admit(GradientNorm& norm, UpdateContext& context) {
    Channel& channel = reducer_.channel;
    const bool host_decides = !rule_.fused || reducer_.model.memory() == Memory::host;
    double squared = 0;
    steps_ = {};
    reducer_.streams.communicate(context.stream, [&] {
      const View on_device = norm.squared();
      context.squared_norm = static_cast<const double*>(on_device.data);
      counts_.advance(used_, on_device, channel.stream());
      if (!host_decides) return;
      channel.drain();
      channel.device().read(&squared, on_device, channel.stream());
      steps_ = counts_.read(channel.stream());
    });
    if (!is_finite(squared)) return false;
    factor_ = rule_.fused ? 1 : gradient_factor(squared, context.options);
    return true;
  }

  /// Returns the first error, once no gather is running. A shard is updated whole, before the first
  /// bucket that has a piece of its parameter, so that a rule may look at all of it.
  std::exception_ptr update_and_gather(const UpdateContext& context) noexcept {
    std::exception_ptr error;
    try {
      const Plan& plan = reducer_.schedule.plan();
      gathers_.begin(plan.size());
      updated_.assign(reducer_.model.size(), false);
      for (std::size_t b = plan.size(); b-- > 0;) {
        if (!list_shards(plan[b])) continue;
        if (!shards_.empty()) rule_.fused ? rule_.update(shards_, context) : run_unfused(context);
        gathers_.push(b, context.stream);
      }
    } catch (...) {
      error = std::current_exception();
    }
    try {
      gathers_.finish(context.stream);
    } catch (...) {
      if (!error) error = std::current_exception();
    }
    return error;
  }

  /// Lists the shards that a bucket waits for. False if none of its parameters has a gradient.
  bool list_shards(const Bucket& bucket) {
    shards_.clear();
    bool any = false;
    for (std::size_t i = bucket.size(); i-- > 0;) {
      const ParamId id = bucket[i].id;
      if (!reducer_.local[id].filled()) continue;
      any = true;
      if (updated_[id] || states_.shard(id).count == 0) continue;
      updated_[id] = true;
      ShardUpdate shard{.id = id,
                        .offset = states_.shard(id).offset,
                        .gradient = reducer_.finalizer.own_part(id),
                        .weights = states_.values(id),
                        .state = states_.of_rule(id),
                        .step = steps_.empty() ? 0 : static_cast<std::uint64_t>(steps_[id]),
                        .device_step = counts_.address(id)};
      if (has_master(shard.weights.dtype)) {
        shard.values = std::exchange(shard.weights, states_.master(id));
      }
      shards_.push_back(shard);
    }
    return any;
  }

  /// Runs the rule between the passes that a fused one makes itself.
  void run_unfused(const UpdateContext& context) {
    Device& device = reducer_.channel.device();
    transfers_.clear();
    for (const ShardUpdate& shard : shards_) {
      const View gradient = reducer_.finalizer.own_part(shard.id);
      if (factor_ != 1) transfers_.push_back({gradient, gradient, factor_});
    }
    device.transfer(transfers_, context.stream);
    states_.refresh(copies(true), context.stream);
    rule_.update(shards_, context);
    device.transfer(copies(false), context.stream);
  }

  /// Between the shards' master weights and their 16-bit values.
  std::span<const Transfer> copies(bool to_master) {
    transfers_.clear();
    for (const ShardUpdate& shard : shards_) {
      if (shard.values.data == nullptr) continue;
      transfers_.push_back(to_master ? Transfer{shard.weights, shard.values}
                                     : Transfer{shard.values, shard.weights});
    }
    return transfers_;
  }

  ReducerCore::Lasting reducer_;
  const UpdateRule& rule_;
  ShardStates& states_;
  StepCounts& counts_;
  GatherQueue& gathers_;
  std::optional<std::uint64_t> applied_;  ///< The serial number of the last gradients.

  // Of the current step
  std::vector<ParamId> used_;
  std::vector<bool> updated_;
  std::span<const double> steps_;  ///< Empty if only the device knows them.
  double factor_ = 1;
  std::vector<ShardUpdate> shards_;
  std::vector<Transfer> transfers_;
};

}  // namespace gradsync::detail
