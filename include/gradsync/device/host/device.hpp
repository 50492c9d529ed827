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

/// The kernels with which the built-in wires work on the device's memory. A user's GPU has none.
inline BlockKernels* block_kernels_of(Device& device) {
  if (BlockKernels* own = device.block_kernels()) return own;
  return device.memory() == Memory::host ? host_device().block_kernels() : nullptr;
}

}  // namespace detail
}  // namespace gradsync

#ifndef GRADSYNC_COMPILED
#include "gradsync/device/host/device-inl.hpp"
#endif
