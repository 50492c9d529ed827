#pragma once

// The bodies of adapter_access.hpp, which has the contracts.

#include "gradsync/adapter_access.hpp"
#include "gradsync/detail/reducer/reducer_core.hpp"
#include "gradsync/detail/util/linkage.hpp"

namespace gradsync {

GRADSYNC_INLINE backend::Channel& AdapterAccess::channel() const noexcept {
  return core_->channel();
}

GRADSYNC_INLINE void AdapterAccess::add_in_stream_order(ParamId id, ConstView gradient,
                                                        Stream stream, Owner owner) {
  core_->contributions().add(id, gradient, stream, std::move(owner),
                             detail::Release::in_stream_order);
}

GRADSYNC_INLINE std::optional<std::size_t> AdapterAccess::next_bucket(bool only_if_ready) {
  return core_->control().next_bucket(only_if_ready);
}

GRADSYNC_INLINE std::optional<ParamId> AdapterAccess::launch_next(bool overlapped) {
  return core_->control().launch_next(overlapped);
}

GRADSYNC_INLINE void AdapterAccess::await_launched() { core_->control().await_launched(); }

GRADSYNC_INLINE void AdapterAccess::set_note(AdapterNote note) {
  const auto lock = core_->state().enter("a note", detail::Phase::open);
  core_->state().set_note(note);
}

GRADSYNC_INLINE CombinedNote AdapterAccess::combined_note() const noexcept {
  detail::StepRecord& record = core_->protocol().combined();
  const detail::ComparedValues values = record.values();
  return {values.differ(detail::StepRecord::fingerprint),
          record.adapter_flags(),
          {values.differ(detail::StepRecord::first_note),
           values.differ(detail::StepRecord::second_note)}};
}

GRADSYNC_INLINE int AdapterAccess::last_rank_with_data() const noexcept {
  return core_->protocol().last_rank_with_data();
}

GRADSYNC_INLINE bool AdapterAccess::was_rejected() const noexcept {
  return core_->control().was_rejected();
}

GRADSYNC_INLINE Owner AdapterAccess::pin() {
  core_->capture().pin();
  return {core_.get(), [core = core_](const void* /*core*/) { core->capture().unpin(); }};
}

GRADSYNC_INLINE Owner AdapterAccess::fix_addresses() { return core_->capture().fix_addresses(); }

GRADSYNC_INLINE void AdapterAccess::follow(Stream stream) { core_->capture().follow(stream); }

GRADSYNC_INLINE void AdapterAccess::queue_deferred_work() {
  core_->capture().queue_deferred_work();
}

GRADSYNC_INLINE StepReport& detail::published_report(ReducerBase& reducer) noexcept {
  return Access::core(reducer)->state().last_report();
}

GRADSYNC_INLINE bool detail::holds_gradients(ReducerBase& reducer) {
  const ReducerCore::Lasting parts = Access::core(reducer)->lasting();
  const auto lock = parts.state.lock();
  return parts.state.phase() != Phase::idle || parts.local.any_carried();
}

GRADSYNC_INLINE bool detail::holds_declarations(ReducerBase& reducer) {
  const auto& core = Access::core(reducer);
  const auto lock = core->state().lock();
  const Declaration& declared = core->state().declared();
  return declared.weight != 1 || declared.tag || core->metrics().any_set();
}

}  // namespace gradsync
