#pragma once

// Takes buckets to the `HookRunner` of gradsync/torch/_hook.py, and its results back.

#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/launch_order.hpp"
#include "gradsync/adapters/torch/detail/settings.hpp"
#include "gradsync/adapters/torch/detail/tensor.hpp"
#include "gradsync/core/wire.hpp"
#include "interpreter.hpp"

namespace gradsync::python {

using namespace detail::autograd;

/// The calls of a hook. In a step each bucket is passed once, in order, and the sparse gradients
/// come last. Only a linear hook, which has no `WholeBuckets`, runs again on late parts.
///
/// A bucket that the ranks hold back passes through the wire unchanged. So the reducer adds this
/// rank's late parts to it and scales it, and the hook gets it whole in `finish`.
class HookCalls {
 public:
  /// The caller holds the GIL. `stream` is the exchanges'.
  HookCalls(std::shared_ptr<Interpreter> python, const py::object& runner, at::Device device,
            std::optional<c10::Stream> stream, const Settings& settings)
      : python_(std::move(python)),
        runner_(share(runner)),
        parameters_(runner.attr("parameters").cast<std::vector<at::Tensor>>()),
        device_(device),
        stream_(stream),
        whole_(settings.whole_buckets),
        takes_tables_(settings.hook_takes_tables),
        main_grad_(settings.mode == GradientMode::main_grad) {}

  [[nodiscard]] bool needs_whole_buckets() const noexcept { return whole_ != nullptr; }

  /// Runs the hook on a bucket that has been launched, unless the ranks hold it back.
  void reduce(Exchange& exchange) {
    const LaunchOrder::OwnCollectives own;
    const c10::OptionalStreamGuard on_stream(stream_);
    const BucketShape& shape = exchange.shape();
    const at::Tensor flat = allocate(shape.count, shape.dtype);
    // A hook divides by the number of ranks itself.
    exchange.gather(view_of(flat),
                    exchange.local_scale() * exchange.common_scale() * shape.ranks());
    const bool runs = !whole_ || (!exchange.is_repair() && exchange.index() == passed_ &&
                                  whole_->agree(may_run_early(exchange)));
    if (!runs || pass(exchange.index(), exchange.is_last(), exchange.pieces(), flat)) {
      exchange.scatter(view_of(flat));
    }
  }

  /// Collective, after the reducer's step: makes the remaining calls, and stores their results.
  void finish(ReducerBase& reducer, std::span<const NamedTensor> tables, double weight) {
    const StepReport& report = reducer.report();
    const bool reduced = report.outcome == Outcome::reduced;
    // A hook that has seen a part of a step needs its last bucket, even if the step is dropped.
    if (!reduced && passed_ == 0) return;
    const LaunchOrder::OwnCollectives own;
    const double scale = reduced ? weight * reducer.size() / report.total_weight : 0;
    python_->call([&] { runner_->attr("note_end_of_backward")(); });
    if (takes_tables_) agree_on_tables(reducer, tables, scale > 0);
    if (whole_) {
      refuse_late_parts(reducer);
      pass_held_buckets(reducer);
    }
    pass_tables(reducer.plan().size(), scale);
    may_overlap_ = python_->call([&] {
      runner_->attr("end_step")(gave_up());
      return !runner_->attr("uses_grads").cast<bool>();
    });
    for (const auto& [index, flat] : unfinished_) copy(reducer, index, flat, Into::gradients);
    unfinished_.clear();
    passed_ = 0;
  }

 private:
  enum class Into : std::uint8_t { flat, gradients };

  struct Table {
    at::Tensor tensor;
    bool has_bucket = false;  ///< From the first step in which it is trainable.
    bool used = false;        ///< By any rank, in this step.
  };

  [[nodiscard]] at::Tensor allocate(std::size_t count, DType dtype) const {
    return at::empty({static_cast<std::int64_t>(count)},
                     at::TensorOptions(scalar_type(dtype)).device(device_));
  }

  [[nodiscard]] py::object gave_up() const {
    return py::cpp_function([python = python_] { return python->gave_up(); });
  }

  /// Not if the end of the step will change the divisor, or add a bucket behind the last one.
  [[nodiscard]] bool may_run_early(const Exchange& exchange) const {
    if (exchange.index() > 0) return true;
    if (!may_overlap_ || exchange.local_scale() == 0) return false;
    const std::span<const Parameter> described = exchange.parameters();
    for (ParamId id = 0; id < described.size(); ++id) {
      if (described[id].frozen && parameters_[id].requires_grad()) return false;
    }
    return std::ranges::none_of(tables_, [](const Table& table) {
      return !table.has_bucket && table.tensor.requires_grad();
    });
  }

  /// Returns whether `flat` has the result. If not, it has when the step has ended.
  bool pass(std::size_t index, bool is_last_dense, std::span<const Piece> pieces,
            const at::Tensor& flat) {
    std::vector<ParamId> ids;
    for (const Piece& piece : pieces) ids.push_back(piece.id);
    const bool is_last = is_last_dense && std::ranges::none_of(tables_, &Table::has_bucket);
    ++passed_;
    const bool done = python_->call([&] {
      return runner_->attr("run_dense")(index, is_last, ids, flat, gave_up()).cast<bool>();
    });
    if (!done) unfinished_.emplace_back(index, flat);
    return done;
  }

  void refuse_late_parts(const ReducerBase& reducer) const {
    const StepReport& report = reducer.report();
    std::vector<std::string> names;
    for (const Bucket& bucket : std::span(reducer.plan()).first(passed_)) {
      for (const Piece& piece : bucket) {
        if (!std::ranges::binary_search(report.late, piece.id)) continue;
        names.push_back(reducer.parameters()[piece.id].name);
      }
    }
    if (names.empty()) return;
    throw UsageError(
        detail::cat("step ", report.step, ": ", detail::quote(names.front()),
                    " got a gradient after the communication hook had run on its bucket, in a way "
                    "that no earlier step showed. Expected to mark a variable ready only once. "
                    "Pass overlap=False, so that the hook runs after backward, or checkpoint with "
                    "use_reentrant=False."),
        {report.step, {}, names});
  }

  void pass_held_buckets(ReducerBase& reducer) {
    const Plan& plan = reducer.plan();
    for (std::size_t index = passed_; index < plan.size(); ++index) {
      std::size_t count = 0;
      for (const Piece& piece : plan[index]) count += piece.count;
      const DType dtype = reducer.parameters()[plan[index].front().id].dtype;
      const at::Tensor flat =
          allocate(count, main_grad_ ? precision::MainGrad<>::accumulation_type(dtype) : dtype);
      copy(reducer, index, flat, Into::flat);
      if (pass(index, index + 1 == plan.size(), plan[index], flat)) {
        copy(reducer, index, flat, Into::gradients);
      }
    }
  }

  /// A parameter that no rank has used is zeros in `flat`, and stays without a gradient.
  void copy(ReducerBase& reducer, std::size_t index, const at::Tensor& flat, Into into) const {
    std::vector<Transfer> transfers;
    std::size_t position = 0;
    for (const Piece& piece : reducer.plan()[index]) {
      const View part = view_of(flat).slice(position, piece.count);
      position += piece.count;
      if (reducer.has_gradient(piece.id)) {
        const View gradient = reducer.gradient(piece.id);
        transfers.push_back(into == Into::flat ? Transfer{part, gradient}
                                               : Transfer{gradient, part});
      } else if (into == Into::flat) {
        transfers.push_back(zeroing(part));
      }
    }
    if (transfers.empty()) return;
    AdapterAccess(reducer).channel().device().transfer(transfers, current_stream(device_));
  }

  /// Collective.
  void agree_on_tables(ReducerBase& reducer, std::span<const NamedTensor> tables, bool counts) {
    constexpr std::uint64_t trainable = 1;
    constexpr std::uint64_t used = 2;
    std::vector<std::uint64_t> flags;
    for (const NamedTensor& table : tables) {
      flags.push_back((table.tensor.requires_grad() ? trainable : 0) |
                      (counts && table.tensor.mutable_grad().defined() ? used : 0));
    }
    AdapterAccess(reducer).channel().combine_bits(flags);
    tables_.resize(tables.size());
    for (std::size_t i = 0; i < tables.size(); ++i) {
      tables_[i] = {tables[i].tensor, tables_[i].has_bucket || flags[i] != 0,
                    (flags[i] & used) != 0};
    }
  }

  /// In the reverse order of registration, like the dense buckets.
  void pass_tables(std::size_t index, double scale) {
    auto left = std::ranges::count_if(tables_, &Table::has_bucket);
    for (auto table = tables_.rbegin(); table != tables_.rend(); ++table) {
      if (!table->has_bucket) continue;
      const bool is_last = --left == 0;
      python_->call([&] {
        runner_->attr("run_sparse")(index++, is_last, table->tensor, scale, table->used, gave_up());
      });
    }
  }

  std::shared_ptr<Interpreter> python_;
  Shared runner_;
  std::vector<at::Tensor> parameters_;  ///< The dense ones, by id.
  at::Device device_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<WholeBuckets> whole_;
  bool takes_tables_;
  bool main_grad_;
  std::vector<Table> tables_;  ///< Known once a step has finished.
  bool may_overlap_ = false;   ///< The first step shows that.

  // Of the step
  std::size_t passed_ = 0;  ///< How many buckets the hook has had.
  /// The buckets whose futures were not complete when the next bucket's turn came.
  std::vector<std::pair<std::size_t, at::Tensor>> unfinished_;
};

/// The wire of a reducer that has a hook.
struct HookWire {
  std::shared_ptr<HookCalls> calls;

  [[nodiscard]] WireTraits traits() const noexcept {
    const bool whole = calls->needs_whole_buckets();
    return {.name = whole ? "a communication hook" : "one of PyTorch's all-reduce hooks",
            .alignment = 1,
            .repairs = true,
            .fixed_buckets = whole};
  }
  static std::size_t scratch_bytes(const BucketShape& /*shape*/) noexcept { return 0; }
  void reduce(Exchange& exchange) const { calls->reduce(exchange); }
};

}  // namespace gradsync::python
