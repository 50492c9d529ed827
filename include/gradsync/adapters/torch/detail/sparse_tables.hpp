#pragma once

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradsync/adapters/torch/detail/borrowed_channel.hpp"
#include "gradsync/adapters/torch/detail/module_state.hpp"
#include "gradsync/sparse.hpp"

namespace gradsync::detail::autograd {

/// The parameters with sparse gradients. Autograd accumulates those, and they travel after a step.
class SparseTables {
 public:
  /// Collective. It borrows `tables`.
  SparseTables(Channel& channel, std::span<const NamedTensor> tables, const Options& options)
      : channel_(channel), tables_(tables) {
    require_alike(channel, tables);
    if (tables.empty()) return;
    std::vector<Parameter> described;
    for (const auto& [name, table, rule, by_default] : tables) {
      Shape shape = table.sizes().vec();
      if (table.is_complex()) shape.push_back(2);
      described.push_back({name, shape, *floating_type(table.scalar_type())});
    }
    reducer_.emplace(std::move(described), BorrowedChannel(channel),
                     SparseOptions{.reduction = options.reduction, .wait = options.wait});
  }

  /// Collective: replaces each `.grad` with the reduction of all ranks' own.
  void reduce(double weight, std::uint64_t step) {
    if (!reducer_) return;
    channel_.label({"the sparse gradients", step});
    const Stream stream = current_stream(tables_.front().tensor.device());
    for (ParamId id = 0; id < tables_.size(); ++id) add(id, stream);
    reducer_->set_weight(weight);
    reducer_->finish(stream);
    for (ParamId id = 0; id < tables_.size(); ++id) {
      tables_[id].tensor.mutable_grad() = reducer_->has_gradient(id) ? result(id) : at::Tensor();
    }
    reducer_->clear(stream);
  }

  void refuse_capture() const {
    if (tables_.empty()) return;
    const std::string& name = tables_.front().name;
    throw UsageError(cat(quote(name),
                         " has a sparse gradient, whose rows the host must read. So its step "
                         "cannot be captured."),
                     {.parameters = {name}});
  }

 private:
  void add(ParamId id, Stream stream) {
    const at::Tensor& table = tables_[id].tensor;
    at::Tensor grad = table.mutable_grad();
    if (!grad.defined()) return;
    grad = grad.detach();
    if (!grad.is_sparse() || grad.sparse_dim() != 1) grad = grad.to_dense().to_sparse(1);
    const at::Tensor rows = grad._indices()[0].cpu().contiguous();
    const at::Tensor values = grad._values().to(table.scalar_type()).resolve_conj().contiguous();
    reducer_->add(id, {rows.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(rows.numel())},
                  view_of(values), stream);
  }

  /// A copy, since the reducer uses its memory again.
  [[nodiscard]] at::Tensor result(ParamId id) const {
    const at::Tensor table = tables_[id].tensor.detach();
    const SparseGradient gradient = reducer_->gradient(id);
    std::vector<std::int64_t> sizes = table.sizes().vec();
    sizes.front() = static_cast<std::int64_t>(gradient.rows.size());
    const at::Tensor rows = at::empty({1, sizes.front()}, at::kLong);
    std::ranges::copy(gradient.rows, rows.mutable_data_ptr<std::int64_t>());
    const at::Tensor values = table.new_empty(sizes);
    values.copy_(Layout(values).over(gradient.values, nullptr, values.options()));
    return at::_sparse_coo_tensor_unsafe(rows.to(table.device()), values, table.sizes(),
                                         values.options().layout(at::kSparse), true);
  }

  Channel& channel_;
  std::span<const NamedTensor> tables_;
  std::optional<SparseReducer> reducer_;
};

}  // namespace gradsync::detail::autograd
