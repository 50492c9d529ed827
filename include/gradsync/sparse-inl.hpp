#pragma once

// The bodies of sparse.hpp, which has the contracts.

#include "gradsync/detail/sparse/sparse_step.hpp"
#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/sparse.hpp"

namespace gradsync {

GRADSYNC_INLINE SparseReducer::SparseReducer(SparseReducer&& other) noexcept = default;
GRADSYNC_INLINE SparseReducer& SparseReducer::operator=(SparseReducer&& other) noexcept = default;
GRADSYNC_INLINE SparseReducer::~SparseReducer() = default;

GRADSYNC_INLINE SparseReducer::SparseReducer(ParameterList tables, backend::Any backend,
                                             SparseOptions options)
    : step_(std::make_unique<detail::SparseStep>(std::move(tables.items), std::move(backend),
                                                 options.reduction, options.main_grad,
                                                 std::move(options.wait))) {}

GRADSYNC_INLINE void SparseReducer::add(ParamId id, std::span<const std::int64_t> rows,
                                        ConstView values, Stream stream) {
  step_->add(id, rows, values, stream);
}

GRADSYNC_INLINE void SparseReducer::set_weight(double weight) { step_->set_weight(weight); }

GRADSYNC_INLINE void SparseReducer::set_loss_scale(double scale) { step_->set_loss_scale(scale); }

GRADSYNC_INLINE const StepReport& SparseReducer::finish(Stream stream) {
  return step_->finish(stream, detail::Ending::normal);
}

GRADSYNC_INLINE const StepReport& SparseReducer::abandon(Stream stream) {
  return step_->finish(stream, detail::Ending::abandon);
}

GRADSYNC_INLINE const StepReport& SparseReducer::finish_joined(Joined as, Stream stream) {
  set_weight(as == Joined::zeros ? 1 : 0);
  return step_->finish(stream, detail::Ending::joined);
}

GRADSYNC_INLINE bool SparseReducer::has_gradient(ParamId id) const {
  return step_->table(id, "has_gradient").reduced;
}

GRADSYNC_INLINE SparseGradient SparseReducer::gradient(ParamId id) const {
  const auto& table = step_->table(id, "gradient");
  return table.reduced ? SparseGradient{table.rows, table.values} : SparseGradient{};
}

GRADSYNC_INLINE Norm SparseReducer::norm(Stream stream) { return step_->norm(stream); }

GRADSYNC_INLINE ConstView SparseReducer::squared_norm(Stream stream) {
  return step_->squared_norm(stream);
}

GRADSYNC_INLINE void SparseReducer::clip(double max_norm, Stream stream) {
  step_->clip(max_norm, stream);
}

GRADSYNC_INLINE detail::NormHolder& SparseReducer::norm_holder() noexcept { return *step_; }

GRADSYNC_INLINE Owner SparseReducer::storage() const noexcept { return step_->storage(); }

GRADSYNC_INLINE void SparseReducer::clear(Stream stream) { step_->clear(stream); }

GRADSYNC_INLINE int SparseReducer::rank() const noexcept { return step_->channel().rank(); }

GRADSYNC_INLINE int SparseReducer::size() const noexcept { return step_->channel().size(); }

GRADSYNC_INLINE std::span<const Parameter> SparseReducer::parameters() const noexcept {
  return step_->parameters();
}

GRADSYNC_INLINE int SparseReducer::last_rank_with_data() const noexcept {
  return step_->last_rank_with_data();
}

}  // namespace gradsync
