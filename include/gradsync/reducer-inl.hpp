#pragma once

// The bodies of reducer.hpp, which has the contracts.

#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/reducer/report_text.hpp"
#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {

GRADSYNC_INLINE ReducerBase::ReducerBase(std::vector<Parameter> parameters, Options options,
                                         detail::Policies policies)
    : core_(std::make_shared<detail::ReducerCore>(std::move(parameters), std::move(options),
                                                  std::move(policies))),
      lifetime_(core_.get(),
                [core = core_](const void* /*core*/) { core->on_reducer_destroyed(); }) {}

GRADSYNC_INLINE void ReducerBase::add(ParamId id, ConstView gradient, Stream stream, Owner owner) {
  core_->contributions().add(id, gradient, stream, std::move(owner), detail::Release::after_run);
}

GRADSYNC_INLINE Slot ReducerBase::slot(ParamId id, Stream stream) { return {core_, id, stream}; }

GRADSYNC_INLINE View ReducerBase::place(ParamId id, Stream stream) {
  return core_->contributions().place(id, stream);
}

GRADSYNC_INLINE View ReducerBase::block() const noexcept { return core_->block(); }

GRADSYNC_INLINE void ReducerBase::declare_final(ParamId id, Stream stream) {
  core_->contributions().declare_final(id, stream);
}

GRADSYNC_INLINE void ReducerBase::expect(ParamId id, std::uint32_t arrivals) {
  core_->contributions().expect(id, arrivals);
}

GRADSYNC_INLINE void ReducerBase::set_frozen(ParamId id, bool frozen) {
  core_->contributions().set_frozen(id, frozen);
}

GRADSYNC_INLINE bool ReducerBase::launched(ParamId id) const {
  return core_->contributions().launched(id);
}

GRADSYNC_INLINE void ReducerBase::set_accumulating(bool on) {
  core_->control().set_accumulating(on);
}

GRADSYNC_INLINE void ReducerBase::launch(std::size_t buckets) { core_->control().launch(buckets); }

GRADSYNC_INLINE void ReducerBase::launch_ready() { core_->control().launch_ready(); }

GRADSYNC_INLINE void ReducerBase::set_weight(double weight) { core_->control().set_weight(weight); }

GRADSYNC_INLINE void ReducerBase::set_loss_scale(double scale) {
  core_->control().set_loss_scale(scale);
}

GRADSYNC_INLINE void ReducerBase::set_tag(std::uint64_t tag) {
  const auto lock = core_->state().enter("set_tag", detail::Phase::open);
  core_->state().set_tag(tag);
}

GRADSYNC_INLINE void ReducerBase::set_metric(std::size_t index, double value) {
  const auto lock = core_->state().enter("set_metric", detail::Phase::open);
  core_->metrics().set(index, value);
}

GRADSYNC_INLINE const StepReport& ReducerBase::finish(Stream stream) {
  core_->control().start_finish(stream, detail::Ending::normal, true);
  return wait(stream);
}

GRADSYNC_INLINE void ReducerBase::start_finish(Stream stream) {
  core_->control().start_finish(stream, detail::Ending::normal);
}

GRADSYNC_INLINE void ReducerBase::start_abandon(Stream stream) {
  core_->control().start_finish(stream, detail::Ending::abandon);
}

GRADSYNC_INLINE void ReducerBase::start_joined(Joined as, Stream stream) {
  clear(stream);
  set_weight(as == Joined::zeros ? 1 : 0);
  core_->control().start_finish(stream, detail::Ending::joined);
}

GRADSYNC_INLINE const StepReport& ReducerBase::wait(Stream stream) {
  return core_->control().wait(stream);
}

GRADSYNC_INLINE bool ReducerBase::has_gradient(ParamId id) const {
  return core_->results().has_gradient(id);
}

GRADSYNC_INLINE View ReducerBase::gradient(ParamId id) const {
  return core_->results().gradient(id);
}

GRADSYNC_INLINE Owner ReducerBase::storage(ParamId id) const {
  return core_->results().storage(id);
}

GRADSYNC_INLINE void ReducerBase::clear(Stream stream) { core_->results().clear(stream, true); }

GRADSYNC_INLINE void ReducerBase::clear(ParamId id, Stream stream) {
  core_->results().clear(id, stream);
}

GRADSYNC_INLINE void ReducerBase::assume_cleared(Stream stream) {
  core_->results().clear(stream, false);
}

GRADSYNC_INLINE Norm ReducerBase::norm(Stream stream) { return core_->results().norm(stream); }

GRADSYNC_INLINE ConstView ReducerBase::squared_norm(Stream stream) {
  return core_->results().squared_norm(stream);
}

GRADSYNC_INLINE void ReducerBase::clip(double max_norm, Stream stream) {
  core_->results().clip(max_norm, stream);
}

GRADSYNC_INLINE View ReducerBase::residual(ParamId id, Stream stream) {
  return core_->results().residual(id, stream);
}

GRADSYNC_INLINE void ReducerBase::synchronize() {
  const auto lock = core_->state().enter("synchronize", detail::Phase::idle);
  core_->channel().drain();
}

GRADSYNC_INLINE Shard ReducerBase::shard(ParamId id) const {
  const auto lock = core_->state().enter(id, "shard", detail::Phase::finishing);
  return core_->model().shard_of(id, rank());
}

GRADSYNC_INLINE void ReducerBase::all_gather_parameters(Stream stream) {
  core_->parameters().all_gather(stream);
}

GRADSYNC_INLINE void ReducerBase::broadcast_parameters(int root, Stream stream) {
  core_->parameters().broadcast(root, stream);
}

GRADSYNC_INLINE void ReducerBase::check_replicas(Stream stream) {
  core_->parameters().check_replicas(core_->state().enter("check_replicas", detail::Phase::idle),
                                     stream);
}

GRADSYNC_INLINE int ReducerBase::rank() const noexcept { return core_->channel().rank(); }

GRADSYNC_INLINE int ReducerBase::size() const noexcept { return core_->channel().size(); }

GRADSYNC_INLINE std::span<const Parameter> ReducerBase::parameters() const noexcept {
  return core_->model().parameters();
}

GRADSYNC_INLINE const Plan& ReducerBase::plan() const noexcept { return core_->plan(); }

GRADSYNC_INLINE const StepReport& ReducerBase::report() const noexcept {
  return core_->state().last_report();
}

GRADSYNC_INLINE std::string ReducerBase::explain() const {
  return detail::explain(report(), parameters());
}

GRADSYNC_INLINE void ReducerBase::require_fixed_ranks() const {
  if (!detail::ChannelControl::defers_failure(core_->channel())) return;
  throw UsageError(
      "join cannot be used on an Elastic's reducer, since the ranks must agree on each step. A "
      "rank without data calls set_weight(0), and then finish on the Elastic.");
}

GRADSYNC_INLINE int ReducerBase::last_rank_with_data() const noexcept {
  return core_->protocol().last_rank_with_data();
}

}  // namespace gradsync
