#pragma once

#include <span>

#include "gradsync/adamw.hpp"
#include "gradsync/adapter_access.hpp"
#include "gradsync/device/cuda/adamw.cuh"
#include "gradsync/device/cuda/device.cuh"

namespace gradsync {

/// `adamw` for a reducer on a GPU. The kernel itself skips a step that is not finite, so the host
/// waits for nothing.
inline UpdateRule cuda_adamw(ReducerBase& reducer, const AdamWOptions& options = {},
                             const AdjustAdamW& adjust = {}) {
  const auto* device = dynamic_cast<CudaDevice*>(&AdapterAccess(reducer).channel().device());
  if (device == nullptr) {
    throw UsageError("cuda_adamw needs a reducer on a CudaDevice. On the host use adamw.");
  }
  const detail::gpu::OnDevice on(device->index());
  detail::gpu::preload<detail::gpu::AdamWBody>();
  return detail::adamw_rule(reducer, options, adjust,
                            [index = device->index()](std::span<const ShardUpdate> shards,
                                                      std::span<const AdamWOptions> settings,
                                                      const UpdateContext& context) {
                              const detail::gpu::OnDevice current(index);
                              detail::gpu::launch_adamw(shards, settings, context);
                            });
}

}  // namespace gradsync
