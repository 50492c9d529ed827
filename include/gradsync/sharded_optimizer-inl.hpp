#pragma once

// The bodies of sharded_optimizer.hpp, which has the contracts.

#include <utility>

#include "gradsync/detail/optimizer/optimizer_core.hpp"
#include "gradsync/detail/util/linkage.hpp"
#include "gradsync/sharded_optimizer.hpp"

namespace gradsync {

GRADSYNC_INLINE ShardedOptimizer::ShardedOptimizer(ReducerBase& reducer, UpdateRule rule,
                                                   Stream stream)
    : core_(std::make_unique<detail::OptimizerCore>(detail::Access::core(reducer), std::move(rule),
                                                    stream)) {}

GRADSYNC_INLINE ShardedOptimizer::ShardedOptimizer(ShardedOptimizer&&) noexcept = default;
GRADSYNC_INLINE ShardedOptimizer& ShardedOptimizer::operator=(ShardedOptimizer&&) noexcept =
    default;
GRADSYNC_INLINE ShardedOptimizer::~ShardedOptimizer() = default;

GRADSYNC_INLINE void ShardedOptimizer::step(const UpdateOptions& options, Stream stream) {
  core_->updater().step(options, stream);
}

GRADSYNC_INLINE std::uint64_t ShardedOptimizer::step_count(ParamId id, Stream stream) {
  return core_->access().step_count(id, stream);
}

GRADSYNC_INLINE View ShardedOptimizer::state(ParamId id, std::string_view name, Stream stream) {
  return core_->access().array(id, name, stream);
}

GRADSYNC_INLINE std::vector<std::byte> ShardedOptimizer::save(Stream stream) {
  return core_->access().save(stream);
}

GRADSYNC_INLINE void ShardedOptimizer::load(std::span<const std::span<const std::byte>> parts,
                                            Stream stream) {
  core_->access().load(parts, stream);
}

}  // namespace gradsync
