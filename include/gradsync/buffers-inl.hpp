#pragma once

// The bodies of buffers.hpp, which has the contracts.

#include "gradsync/buffers.hpp"
#include "gradsync/detail/buffers/buffer_set.hpp"
#include "gradsync/detail/util/linkage.hpp"

namespace gradsync {

GRADSYNC_INLINE BufferSync::BufferSync(BufferSync&& other) noexcept = default;
GRADSYNC_INLINE BufferSync& BufferSync::operator=(BufferSync&& other) noexcept = default;
GRADSYNC_INLINE BufferSync::~BufferSync() = default;

GRADSYNC_INLINE BufferSync::BufferSync(std::vector<ModuleBuffer> buffers, backend::Any backend,
                                       WaitOptions wait, Stream stream)
    : set_(std::make_unique<detail::BufferSet>(std::move(buffers), std::move(backend),
                                               std::move(wait), stream)) {}

GRADSYNC_INLINE void BufferSync::rebind(std::size_t id, View values) { set_->rebind(id, values); }

GRADSYNC_INLINE void BufferSync::apply(int root, Stream stream) {
  set_->synchronize(root, stream, true);
}

GRADSYNC_INLINE void BufferSync::apply(const StepReport& step, Stream stream) {
  set_->synchronize(detail::first_rank_with_data(step, size()), stream, true, true);
}

GRADSYNC_INLINE void BufferSync::broadcast(int root, Stream stream) {
  set_->synchronize(root, stream, false);
}

GRADSYNC_INLINE std::size_t BufferSync::bytes_sent() const noexcept { return set_->bytes_sent(); }

GRADSYNC_INLINE int BufferSync::rank() const noexcept { return set_->channel().rank(); }

GRADSYNC_INLINE int BufferSync::size() const noexcept { return set_->channel().size(); }

}  // namespace gradsync
