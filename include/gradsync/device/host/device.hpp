#pragma once

#include <cstddef>

#include "gradsync/core/device.hpp"
#include "gradsync/device/host/sum_operands.hpp"

namespace gradsync {

/// The device that a host backend returns from `device()`.
Device& host_device();

namespace detail {

/// Runs one transfer, with its scale multiplied by `factor`.
void run_transfer(const Transfer& transfer, double factor = 1);

/// Each target becomes `scale * (source 0 + source 1 + ...)`, added in that order and rounded once.
/// Every host backend sums with this, so that their results are equal bit for bit.
void sum_into(const SumOperands& operands, std::size_t count, DType dtype, double scale);

/// The kernels with which a built-in `wire` works on the device's memory.
inline BlockKernels& block_kernels_of(Device& device, const char* wire) {
  if (BlockKernels* own = device.block_kernels()) return *own;
  if (device.memory() == Memory::host) return *host_device().block_kernels();
  throw UsageError(cat("on a GPU, the ", wire, " wire needs a backend with a CudaDevice."));
}

}  // namespace detail
}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/device/host/device-inl.hpp"
#endif
