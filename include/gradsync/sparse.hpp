#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "gradsync/backend/any.hpp"
#include "gradsync/core/options.hpp"
#include "gradsync/core/report.hpp"

namespace gradsync {
class NormGroup;
namespace detail {
class NormHolder;
class SparseStep;
}  // namespace detail

/// A sparse reducer's settings. The first two must be the same on every rank.
struct SparseOptions {
  Reduction reduction = Reduction::mean;
  /// Sum the gradients of fp16 and bf16 tables in fp32.
  bool main_grad = false;
  WaitOptions wait{};
};

/// The rows of a table that some rank touched.
struct SparseGradient {
  std::span<const std::int64_t> rows;  ///< On the host, ascending, and each once.
  View values;                         ///< Those rows one after another, in the accumulation type.
};

/// Synchronises row-sparse gradients, as embedding tables have. Only rows that some rank touched
/// travel. A table's first dimension counts its rows.
///
/// Steps and errors are those of a `Reducer`, but nothing travels before `finish`, and calls come
/// from one thread at a time. On a GPU the host waits only when a step needs more memory than any
/// before it, or if the control channel is NCCL itself. There a rank adds up the repeats of a row
/// in fp32 or wider, whatever the table's dtype.
class SparseReducer {
 public:
  /// Collective, on a backend of its own. If the ranks' tables or options differ, every rank throws
  /// the same error.
  SparseReducer(ParameterList tables, backend::Any backend, SparseOptions options = {});

  SparseReducer(SparseReducer&& other) noexcept;
  SparseReducer& operator=(SparseReducer&& other) noexcept;
  ~SparseReducer();

  /// Contributes one row of `values` for each id in `rows`, which is host memory and may be empty
  /// or have repeats. The values, of the table's dtype or its accumulation type, are copied on
  /// `stream`.
  void add(ParamId id, std::span<const std::int64_t> rows, ConstView values, Stream stream = {});

  /// This rank's weight in this step. The default is 1. With 0 the rank takes part but its rows do
  /// not. Other values need `Reduction::weighted_mean`.
  void set_weight(double weight);

  /// The factor that the loss was multiplied by. `finish` removes it. It stays in force, and must
  /// be the same on every rank.
  void set_loss_scale(double scale);

  /// Collective: ends the step. The gradients are then ready for the host, or for work queued on
  /// `stream`. The report's `bytes_sent` includes the row ids, and it has no buckets. If the rows
  /// do not fit in memory, every rank gets a `ResourceError`, and can still abandon the step.
  const StepReport& finish(Stream stream = {});

  /// Collective, in place of `finish`: ends the step so that every rank drops it.
  const StepReport& abandon(Stream stream = {});

  /// Collective, in place of `finish`: ends one step as a rank that is out of data. Beside a dense
  /// reducer, call it after each `start_joined` and `wait` of that one, until all have joined. The
  /// dense `join` will not do, since its `on_step` leaves out the steps that are dropped.
  const StepReport& finish_joined(Joined as = Joined::excluded, Stream stream = {});

  /// Takes part in steps until every rank has joined. See `ReducerBase::join`.
  template <class OnStep>
  int join(OnStep on_step, Joined as = Joined::excluded, Stream stream = {}) {
    for (;;) {
      const StepReport& report = finish_joined(as, stream);
      if (report.outcome == Outcome::all_joined) return last_rank_with_data();
      if (report.outcome == Outcome::reduced) on_step(report);
    }
  }

  /// Whether some rank called `add` for the table in the last step, and it was not cleared since.
  [[nodiscard]] bool has_gradient(ParamId id) const;

  /// The reduced gradient, or an empty one. It is valid until the next `add`, `finish` or `clear`.
  [[nodiscard]] SparseGradient gradient(ParamId id) const;

  /// The norm of all tables' gradients, and clipping by it, as in `ReducerBase`. A `NormGroup`
  /// makes it the norm of the dense and the sparse gradients together.
  Norm norm(Stream stream = {});
  ConstView squared_norm(Stream stream = {});
  void clip(double max_norm, Stream stream = {});

  /// Keeps the memory behind the gradients' values alive, even past the reducer.
  [[nodiscard]] Owner storage() const noexcept;

  /// Drops the gradients and any contributions, after the reads queued on `stream`. A gradient that
  /// is not cleared carries over into the next mean. With a sum or a loss scale it cannot, and
  /// throws.
  void clear(Stream stream = {});

  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] int size() const noexcept;
  [[nodiscard]] std::span<const Parameter> parameters() const noexcept;

 private:
  friend class NormGroup;
  [[nodiscard]] detail::NormHolder& norm_holder() noexcept;
  [[nodiscard]] int last_rank_with_data() const noexcept;

  std::unique_ptr<detail::SparseStep> step_;
};

}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/sparse-inl.hpp"
#endif
