#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/backend/threads.hpp"
#include "gradsync/bucketing/by_size.hpp"
#include "gradsync/core/options.hpp"
#include "gradsync/core/report.hpp"
#include "gradsync/core/trace.hpp"
#include "gradsync/detail/reducer/composition.hpp"
#include "gradsync/precision/accumulation.hpp"
#include "gradsync/slot.hpp"
#include "gradsync/unused/policies.hpp"

namespace gradsync {
namespace detail {
struct Access;
}  // namespace detail

/// A reducer with its policies erased: take a `ReducerBase&` to accept any `Reducer`.
///
/// A step is any number of contributions, then `finish`, then reading the gradients, then `clear`.
/// Every rank must finish the same number of steps; nothing else needs to agree. Contributions and
/// hints may come from several threads at once. The calls that end a step, and those between steps,
/// come from one thread at a time.
///
/// A `UsageError` leaves everything as it was. After a `TimeoutError`, `PeerError`, `BackendError`,
/// `MismatchError` or `AbortedError` the reducer has failed, and later calls throw the same error.
/// A stream that is passed in must stay alive until the next step has ended.
class ReducerBase {
 public:
  // Contributions

  /// Hands over a gradient, of the parameter's dtype or of its accumulation type, produced on
  /// `stream`. It is only read. The host copies it at once. A GPU queues the copy on `stream`, or,
  /// given an `owner`, batches it with others: then it must not change until the owner is dropped.
  void add(ParamId id, ConstView gradient, Stream stream = {}, Owner owner = {});

  /// Lends memory for the caller's own kernel on `stream` to write one contribution into.
  /// Other threads' contributions to this parameter wait until the slot is committed or dropped.
  [[nodiscard]] Slot slot(ParamId id, Stream stream = {});

  /// Makes the parameter's gradient memory a stable place, and returns it: zeroed (on `stream`)
  /// unless it holds a gradient, at a fixed address, for kernels that only add. From now on the
  /// parameter counts as used in each step without a `skip`, and its bucket waits for
  /// `declare_final`, `skip` or `finish`.
  View place(ParamId id, Stream stream = {});

  /// The flat gradient block that `Parameter::block_offset` lays out, in the accumulation type. It
  /// is zeroed when the constructor returns, aligned to 64 bytes, and never moves. gradsync neither
  /// reads nor writes its padding again. Empty if no parameter has an offset.
  [[nodiscard]] View block() const noexcept;

  /// Says that a stable place gets nothing more in this step than what is queued on `stream`.
  void declare_final(ParamId id, Stream stream = {});

  // Hints and launch control. A wrong hint costs time and never changes the result, except that
  // `skip` of a stable place is a promise not to write to it.

  /// Forecasts `arrivals` contributions in this step, those made while accumulating aside.
  void expect(ParamId id, std::uint32_t arrivals);
  void skip(ParamId id) { expect(id, 0); }

  /// While on, contributions only accumulate and launch nothing: for every micro-batch but the
  /// last. The end of a step turns it off.
  void set_accumulating(bool on);

  /// Launches the first `buckets` of the plan, whatever the forecast says. Calling it at the same
  /// points on every rank, under `Launch::manual`, orders gradsync against other GPU collectives.
  void launch(std::size_t buckets);

  /// Launches the buckets that the forecast allows, as `Launch::automatic` would have.
  void launch_ready();

  // What this rank declares about a step

  /// This rank's weight in this step, before its first launch. The default is 1. With 0 the rank
  /// takes part but its gradients do not. Other values need `Reduction::weighted_mean`.
  void set_weight(double weight);

  /// The factor that the loss was multiplied by, before the step's first launch. `finish` removes
  /// it. It stays in force, and must be the same on every rank.
  void set_loss_scale(double scale);

  /// A number, such as the optimizer's step count, that ranks must agree on in this step.
  void set_tag(std::uint64_t tag);

  /// This rank's value of `Options::metrics[index]` in this step, at any time before
  /// `start_finish`. The last call counts. `StepReport::metrics` has the result, whatever the
  /// outcome and the weights.
  void set_metric(std::size_t index, double value);

  /// Takes effect at the end of a step: unfreezing if any rank asks, freezing once all have and the
  /// parameter has no gradient. A stable place has one unless it is skipped.
  /// A contribution to a frozen parameter unfreezes it.
  void set_frozen(ParamId id, bool frozen);

  // The end of a step. A report is valid until the next step ends.

  /// Ends the step. The gradients are then ready for the host, or for work queued on `stream`.
  /// Stable places that were not declared final are taken to be written on `stream`.
  const StepReport& finish(Stream stream = {});

  /// The two halves of `finish`. With several reducers, start all before waiting on any; on a GPU,
  /// use one order on every rank.
  void start_finish(Stream stream = {});
  const StepReport& wait(Stream stream = {});

  /// Ends the step so that every rank drops it. Open slots become void. `start_abandon` is its
  /// first half, which `wait` completes.
  const StepReport& abandon(Stream stream = {}) {
    start_abandon(stream);
    return wait(stream);
  }
  void start_abandon(Stream stream = {});

  /// Clears, and starts to finish a step as a rank that is out of data. `wait` completes it.
  void start_joined(Joined as = Joined::excluded, Stream stream = {});

  /// For a rank that is out of data: takes part in steps until every rank has joined. It calls
  /// `on_step(report)` after each reduced step, where the caller should run its optimizer to keep
  /// its replica equal. Returns a rank that had data last, from which to broadcast otherwise.
  template <class OnStep>
  int join(OnStep on_step, Joined as = Joined::excluded, Stream stream = {}) {
    require_fixed_ranks();
    for (;;) {
      start_joined(as, stream);
      const StepReport& report = wait(stream);
      if (report.outcome == Outcome::all_joined) return last_rank_with_data();
      if (report.outcome == Outcome::reduced) on_step(report);
    }
  }

  // Between steps

  /// Whether the last step left a gradient that has not been cleared.
  [[nodiscard]] bool has_gradient(ParamId id) const;

  /// The reduced gradient, in the accumulation type; empty, with null data, if there is none. If
  /// sharded, only `shard(id)`. It is valid until the next contribution or `clear`.
  [[nodiscard]] View gradient(ParamId id) const;

  /// Keeps the memory behind `gradient(id)` alive, even past the reducer. Freezing may move
  /// gradients to other memory, unless some rank has a stable place.
  [[nodiscard]] Owner storage(ParamId id) const;

  /// Drops the gradients, after the reads queued on `stream`, and zeroes stable places. A gradient
  /// that is not cleared carries over, and the next step adds to it. Sums and sharding cannot carry
  /// over, and throw `UsageError`. It also works within a step, until the first launch.
  void clear(Stream stream = {});
  /// Drops one gradient, until its bucket is launched.
  void clear(ParamId id, Stream stream = {});
  /// Like `clear`, for a caller that zeroes its stable places itself.
  void assume_cleared(Stream stream = {});

  /// The norm of the last step's gradients, before clipping. On a GPU it waits for the device.
  /// If sharded, the first of `norm`, `squared_norm` and `clip` after a step is collective.
  Norm norm(Stream stream = {});
  /// The same, squared, as one fp64 in device memory, with no wait. It is finite if all elements
  /// are.
  ConstView squared_norm(Stream stream = {});
  /// Once a step: scales the gradients down to `max_norm` if their norm is finite and larger. It
  /// does not wait for the device.
  void clip(double max_norm, Stream stream = {});

  /// Waits until the device has completed the last step, and throws if it failed.
  void synchronize();

  /// The fp32 error-feedback state of a parameter. Empty if it has none. See also `save_state`.
  View residual(ParamId id, Stream stream = {});

  /// The elements of a parameter whose gradient this rank gets: all of them, unless sharded.
  [[nodiscard]] Shard shard(ParamId id) const;

  /// Collective: copies each owner's shard of the unfrozen parameters' values to every rank.
  void all_gather_parameters(Stream stream = {});
  /// Collective: copies the root's parameter values to every rank.
  void broadcast_parameters(int root = 0, Stream stream = {});
  /// Collective: throws `DriftError`, naming the first parameter whose values differ and the ranks.
  /// It reads every value to the host.
  void check_replicas(Stream stream = {});

  // Facts

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  [[nodiscard]] std::span<const Parameter> parameters() const noexcept;
  [[nodiscard]] const Plan& plan() const noexcept;
  /// Whether a contribution to this parameter would now miss its bucket.
  [[nodiscard]] bool launched(ParamId id) const;
  [[nodiscard]] const StepReport& report() const noexcept;
  /// The last report in words, with names, and with what to change.
  [[nodiscard]] std::string explain() const;

 protected:
  ReducerBase(std::vector<Parameter> parameters, Options options, detail::Policies policies);
  ReducerBase(ReducerBase&&) noexcept = default;
  ReducerBase& operator=(ReducerBase&&) noexcept = default;
  /// In mid-step it does not wait for peers: they get a `PeerError`.
  ~ReducerBase() = default;

 private:
  friend struct detail::Access;
  void require_fixed_ranks() const;
  [[nodiscard]] int last_rank_with_data() const noexcept;

  std::shared_ptr<detail::ReducerCore> core_;
  Owner lifetime_;  ///< Its end tells the core that the reducer is gone.
};

/// Synchronises the gradients of `parameters` over the ranks of `backend`. See `ReducerBase`.
template <class Bucketing = bucketing::BySize, class Precision = precision::Native<>,
          class Unused = unused::KeepAbsent, class Backend = backend::Threads>
class Reducer : detail::Composition<Bucketing, Precision, Unused, Backend>, public ReducerBase {
 public:
  /// Collective. If the ranks' parameters, options or plans differ, or one rank cannot go on, every
  /// rank throws the same error.
  Reducer(ParameterList parameters, Backend backend, Options options = {}, Bucketing bucketing = {},
          Precision precision = {}, Unused unused = {})
      : ReducerBase(std::move(parameters.items), std::move(options),
                    Reducer::erase(std::move(bucketing), std::move(precision), std::move(unused),
                                   std::move(backend))) {}
};

namespace detail {

/// How the library's own classes beside a reducer reach its parts.
struct Access {
  static const std::shared_ptr<ReducerCore>& core(const ReducerBase& reducer) noexcept {
    return reducer.core_;
  }
};

}  // namespace detail
}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/reducer-inl.hpp"
#endif
