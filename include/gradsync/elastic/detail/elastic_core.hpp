#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapter_access.hpp"
#include "gradsync/checkpoint.hpp"
#include "gradsync/detail/plan/model.hpp"
#include "gradsync/elastic/detail/membership.hpp"
#include "gradsync/elastic/detail/state_transfer.hpp"
#include "gradsync/elastic/options.hpp"

namespace gradsync::detail::elastic {

/// Any reducer. One can take another's place at the same address.
struct ReducerValue final : ReducerBase {
  explicit ReducerValue(ReducerBase&& other) noexcept : ReducerBase(std::move(other)) {}
};

/// Makes each generation's reducer, with its policies.
using Recipe = std::function<ReducerValue(std::vector<Parameter>, backend::Any, Options)>;

/// Keeps a reducer for a `Membership`'s ranks. `Elastic` has the contracts.
class ElasticCore {
 public:
  ElasticCore(std::vector<Parameter> parameters, ElasticGroup group, ElasticOptions settings,
              Options options, Recipe recipe)
      : parameters_(std::move(parameters)),
        settings_(std::move(settings)),
        options_(std::move(options)),
        recipe_(std::move(recipe)),
        membership_(Membership::create(std::move(group), settings_.min_ranks, options_.wait,
                                       facts(), settings_.first_step)) {
    membership_->enter(false);
    set_up({});
  }

  [[nodiscard]] Membership& membership() const noexcept { return *membership_; }
  [[nodiscard]] ReducerBase& reducer() noexcept { return *reducer_; }

  void begin_step(Stream stream) {
    require_own_steps();
    if (holds_gradients(*reducer_)) {
      throw UsageError(
          "begin_step may replace the reducer, and its gradients would be lost. Call it after "
          "clear and before the first contribution. A loop that accumulates over several steps "
          "calls it before the first of them only.");
    }
    if (holds_declarations(*reducer_)) {
      throw UsageError(
          "begin_step may replace the reducer, and the step's weight, tag and metrics would be "
          "lost. Set them after begin_step.");
    }
    if (!std::exchange(has_stepped_, false) || !membership_->has_applicant()) return;
    const StepReport last = reducer_->report();
    or_stop([&] { membership_->admit(); });
    set_up(stream, &last);
  }

  bool end_step(bool abandons, Stream stream) {
    require_own_steps();
    Channel& channel = AdapterAccess(*reducer_).channel();
    std::exception_ptr failure;
    std::exception_ptr verdict;  // of a step that is complete on every rank
    try {
      (void)(abandons ? reducer_->abandon(stream) : reducer_->finish(stream));
    } catch (const UsageError&) {
      if (!channel.failed()) throw;  // it has had no effect
    } catch (...) {
      verdict = std::current_exception();
    }
    try {
      channel.drain();
      channel.throw_if_failed();
    } catch (...) {
      failure = std::current_exception();
    }
    bool counts = false;
    or_stop([&] { counts = membership_->end_step(failure, verdict); });
    has_stepped_ = true;
    if (!counts) {
      set_up(stream);
      return false;
    }
    StepReport& report = published_report(*reducer_);
    reported_ = report.step;
    if (!report.abandoned_by.empty())
      report.abandoned_by = Numbering(membership_->reducer_ranks()).ranks(report.abandoned_by);
    AdapterAccess(*reducer_).queue_deferred_work();
    if (verdict) std::rethrow_exception(verdict);
    return reducer_->report().outcome == Outcome::reduced;
  }

 private:
  [[nodiscard]] std::vector<Fact> facts() const {
    if (static_cast<bool>(settings_.save) != static_cast<bool>(settings_.load))
      throw UsageError("ElasticOptions needs both save and load, or neither.");
    std::vector<Fact> all{{settings_.save ? "a save function" : "no save function"},
                          {settings_.device_backend ? "a device backend" : "no device backend"}};
    for (const Parameter& one : parameters_) {
      if (one.data == nullptr && one.count() > 0)
        refuse<UsageError>(one, "has no data, but a rank that joins needs its values.");
      all.push_back(
          {cat("parameter ", quote(one.name), " ", shape_text(one.shape), " ", name_of(one.dtype)),
           one.name});
    }
    for (const auto& [name, values] : settings_.state) {
      if (values.data == nullptr && values.count > 0)
        throw UsageError(cat("the state ", quote(name), " has no memory."));
      if (values.memory != Memory::host && !settings_.device_backend)
        throw UsageError(
            cat("the state ", quote(name), " is on a GPU, which needs a device_backend."));
      all.push_back({cat("state ", quote(name), " of ", values.count, " ", name_of(values.dtype))});
    }
    return all;
  }

  void require_own_steps() const {
    membership_->throw_if_ended();
    if (reducer_->report().step == reported_.value_or(0) &&
        (reported_ || reducer_->report().buckets.empty())) {
      return;
    }
    throw UsageError(
        "a step was ended on the reducer itself, so the ranks have not agreed that it counts. Call "
        "finish and abandon on the Elastic.");
  }

  /// A new reducer shows the `last` step's report. Without one, that step was dropped.
  void set_up(Stream stream, const StepReport* last = nullptr) {
    std::optional<MembershipChange> change;
    or_stop(
        [&] { change = membership_->set_up([&](const Setup& setup) { build(setup, stream); }); });
    if (!change) return;
    if (last != nullptr || has_stepped_) {
      const StepReport dropped{
          .step = change->step - 1,
          .outcome = Outcome::abandoned,
          .abandoned_by = change->lost,
          .metrics = std::vector<std::optional<double>>(options_.metrics.size())};
      published_report(*reducer_) = last != nullptr ? *last : dropped;
      reported_ = reducer_->report().step;
    }
    if (settings_.on_change) settings_.on_change(*change);
  }

  void build(const Setup& setup, Stream stream) {
    if (reducer_) {
      if (is_complete_) saved_ = save_replicated_state(*reducer_, membership_->steps());
      reducer_.reset();
    }
    is_complete_ = false;
    reported_.reset();
    backend::Any host = membership_->reducer_backend();
    Options options = options_;
    options.broadcast_parameters = false;
    options.wait = membership_->wait_options();
    reducer_.emplace(recipe_(
        parameters_,
        settings_.device_backend ? settings_.device_backend(std::move(host)) : std::move(host),
        std::move(options)));
    Channel& channel = AdapterAccess(*reducer_).channel();
    channel.device().order(stream, channel.stream());
    if (setup.has_founders && options_.broadcast_parameters)
      reducer_->broadcast_parameters(setup.source, stream);

    StateTransfer transfer(membership_->channel(), setup);
    if (setup.has_newcomers) send_state(transfer, setup, channel);
    if (setup.is_source && saved_.empty() && membership_->steps() > 0)
      saved_ = save_replicated_state(*reducer_, membership_->steps());  // for the step's number
    const std::vector<std::byte> saved = transfer.share(saved_);
    // This also clears what a dropped step left in the caller's own gradient memory.
    if (!saved.empty()) restore_state(*reducer_, saved, Restore::replicated, stream);
    channel.drain();
    ChannelControl::defer_failure(channel);
    is_complete_ = true;
  }

  void send_state(StateTransfer& transfer, const Setup& setup, Channel& channel) const {
    for (const Parameter& one : parameters_)
      transfer.copy(one.values(), &channel.device(), channel.stream());
    for (const ReplicatedState& one : settings_.state)
      transfer.copy(one.values, &channel.device(), channel.stream());
    if (!settings_.save) return;
    const auto bytes =
        transfer.share(setup.is_source ? settings_.save() : std::vector<std::byte>());
    if (setup.is_newcomer) settings_.load(bytes);
  }

  /// If `work` ends the membership, each later call of the reducer throws that error.
  template <class Work>
  void or_stop(Work work) {
    try {
      work();
    } catch (...) {
      reducer_.reset();
      reducer_.emplace(Reducer<>({{"none", {1}}}, {}));
      AdapterAccess(*reducer_).channel().fail(std::current_exception());
      throw;
    }
  }

  std::vector<Parameter> parameters_;
  ElasticOptions settings_;
  Options options_;
  Recipe recipe_;
  std::shared_ptr<Membership> membership_;
  std::optional<ReducerValue> reducer_;
  std::vector<std::byte> saved_;           ///< The last complete reducer's state.
  std::optional<std::uint64_t> reported_;  ///< The last step that this reducer has ended here.
  bool is_complete_ = false;
  bool has_stepped_ = false;
};

}  // namespace gradsync::detail::elastic
