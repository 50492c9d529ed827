#pragma once

#include <cstdint>
#include <exception>
#include <optional>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/note_flags.hpp"
#include "gradsync/adapters/torch/detail/parameter_table.hpp"
#include "gradsync/detail/util/hash.hpp"

namespace gradsync::detail::autograd {

/// Judges a step that an optimizer has begun, because its gradients came from no step: from
/// `autograd.grad`, or from a local pass. Their mean is right, unless each rank has already clipped
/// its own. If they are equal on all ranks, the user has synchronised them, and any edit is fine.
class UnsyncedGradients {
 public:
  explicit UnsyncedGradients(ParameterTable& table) : table_(table) {}

  void after_local_pass() {
    versions_ = sum_of_versions();
    left_.clear();
    for (const ParameterTable::Entry& entry : table_.entries())
      left_.push_back(ParameterTable::shown(entry).unsafeGetTensorImpl());
  }

  /// Not so if the user has put the gradients from before it back.
  [[nodiscard]] bool any_left_by_local_pass() const {
    for (std::size_t i = 0; i < left_.size(); ++i) {
      const at::Tensor gradient = ParameterTable::shown(table_.entries()[i]);
      if (gradient.defined() && gradient.unsafeGetTensorImpl() == left_[i]) return true;
    }
    return false;
  }

  /// Makes the next step such a one. Returns false, and does not, if the gradients are all zero and
  /// not `computed`: that is how libraries make an optimizer allocate its state, on any rank.
  /// `coverage` stands for the optimizer's parameters: ranks that differ in it have sharded it.
  bool claim_step(bool computed, std::uint64_t coverage) {
    Hash hash;
    for (const ParameterTable::Entry& entry : table_.entries()) {
      const at::Tensor gradient = ParameterTable::shown(entry);
      if (!gradient.defined()) continue;
      const at::Tensor values = gradient.detach();
      const auto norm = (values.is_sparse() ? values._values() : values).norm().item<double>();
      computed = computed || norm != 0;
      hash.add(same_bits<std::uint64_t>(norm));
    }
    const bool edited = sum_of_versions() != versions_;
    if (computed) claim_ = {edited ? hash.value() : coverage, edited};
    return computed;
  }

  void write(AdapterNote& note, bool contributes) {
    versions_ = 0;
    if (const auto claim = std::exchange(claim_, {})) {
      note.values[note_value::gradients] = claim->digest;
      note.flags |= flag::begun_by_optimizer | (claim->edited ? flag::gradients_edited : 0);
    } else if (contributes) {
      note.flags |= flag::not_begun_by_optimizer;
    }
  }

  /// Returns the error that every rank has, if any.
  static std::exception_ptr judge(const CombinedNote& note, std::uint64_t step) {
    if ((note.flags & flag::begun_by_optimizer) == 0) return nullptr;
    if ((note.flags & flag::not_begun_by_optimizer) != 0) {
      return std::make_exception_ptr(MismatchError(
          cat("step ", step, ": the ranks have run different numbers of backward passes. One was ",
              "about to step its optimizer on gradients that were never synchronised, while ",
              "another ran a backward pass. For a local update, use no_sync()."),
          {step}));
    }
    if (!note.values_differ[note_value::gradients]) return nullptr;
    if ((note.flags & flag::gradients_edited) == 0) {
      return std::make_exception_ptr(UsageError(
          cat("step ", step, ": optimizers that hold different parameters on each rank were about ",
              "to step on gradients that gradsync never synchronised. If the loop has reduced ",
              "them itself, step under no_sync() or pass sync_bare_module=False."),
          {step}));
    }
    return std::make_exception_ptr(UsageError(
        cat("step ", step, ": an optimizer was about to step on gradients that were never ",
            "synchronised, and that have been edited in place, as by clipping. They came from ",
            "autograd.grad, or from the bare module in eval() mode. Call take_part(weight=1) as ",
            "soon as they are complete, or use no_sync() if the update is meant to be local."),
        {step}));
  }

 private:
  struct Claim {
    std::uint64_t digest;
    bool edited;
  };

  [[nodiscard]] std::int64_t sum_of_versions() const {
    std::int64_t sum = 0;
    for (const ParameterTable::Entry& entry : table_.entries()) {
      const at::Tensor gradient = ParameterTable::shown(entry);
      if (gradient.defined()) sum += version_of(gradient);
    }
    return sum;
  }

  ParameterTable& table_;
  std::int64_t versions_ = 0;      ///< As the last local pass left them.
  std::vector<const void*> left_;  ///< Which tensors they were.
  std::optional<Claim> claim_;
};

}  // namespace gradsync::detail::autograd
