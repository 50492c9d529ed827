#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "gradsync/channel.hpp"
#include "gradsync/reducer.hpp"

namespace gradsync {

/// The calls of a reducer that only a framework's adapter needs. The PyTorch adapter reaches its
/// reducer through these and `ReducerBase` alone. It keeps the reducer's memory and channel alive,
/// as a graph needs.
class AdapterAccess {
 public:
  explicit AdapterAccess(ReducerBase& reducer) noexcept : core_(detail::Access::core(reducer)) {}

  /// The reducer's own channel, for collectives between its steps. That spares a second set of
  /// connections, and on a GPU a second communicator.
  [[nodiscard]] backend::Channel& channel() const noexcept;

  /// Like `ReducerBase::add`, for a caching allocator: on a GPU the copy is queued on `stream`, and
  /// the owner is dropped as soon as it is queued.
  void add_in_stream_order(ParamId id, ConstView gradient, Stream stream, Owner owner);

  // Launching one bucket at a time, in an order among other collectives. Use `Launch::manual`.

  /// The bucket that leaves next, if any is left, and with `only_if_ready`, waits for nothing more.
  [[nodiscard]] std::optional<std::size_t> next_bucket(bool only_if_ready);
  /// Launches it, ready or not, and reports it as `overlapped` or not. If one of its parameters has
  /// an open slot, or is a stable place that is neither final nor skipped, the step ends as
  /// abandoned, and that parameter is returned.
  std::optional<ParamId> launch_next(bool overlapped);
  /// Returns once the launched buckets are exchanged, or on a GPU queued on `channel().stream()`.
  void await_launched();

  // The step record

  /// Sends `note` with this step's record. Call it before `start_finish`. A rank that does not, as
  /// in `join`, sends zeros.
  void set_note(AdapterNote note);
  /// The ranks' notes in the last step.
  [[nodiscard]] CombinedNote combined_note() const noexcept;
  /// A rank that was among the last to have data, as `ReducerBase::join` returns it.
  [[nodiscard]] int last_rank_with_data() const noexcept;
  /// Whether the last `wait` threw on every rank, and left the reducer able to go on.
  [[nodiscard]] bool was_rejected() const noexcept;

  // For a graph that the framework captures and replays. See `Device::graph_capture`.

  /// While the result lives, the plan stays, and each step must use the same parameters and ranks
  /// as the last one. Throws `UsageError` unless that one was reduced and kept its plan.
  [[nodiscard]] Owner pin();
  /// From now on no gradient moves. Returns the other memory that a step uses, which a later plan
  /// may replace.
  [[nodiscard]] Owner fix_addresses();
  /// Makes the step's first collective wait for `stream`, and so join its capture.
  void follow(Stream stream);
  /// Queues on `channel().stream()` what the last step has left for the next one to do.
  void queue_deferred_work();

 private:
  std::shared_ptr<detail::ReducerCore> core_;
};

namespace detail {

/// Between steps: what `ReducerBase::report` shows, for a reducer that takes another's place.
StepReport& published_report(ReducerBase& reducer) noexcept;
/// Whether a step has begun, or gradients carry over to the next. Another reducer would lack them.
bool holds_gradients(ReducerBase& reducer);
/// Whether the next step has been given a weight, a tag or a metric, which another would lack too.
bool holds_declarations(ReducerBase& reducer);

}  // namespace detail
}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/adapter_access-inl.hpp"
#endif
