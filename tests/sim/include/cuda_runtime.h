#pragma once

// The vendor's header, plus what nvcc would add: thread indices, memory intrinsics and launches.

#include_next <cuda_runtime.h>

#include <cstring>

#include "sim/footprint.hpp"
#include "sim/grid.hpp"
#include "sim/kernel.hpp"

#define GRADSYNC_SIMULATED 1
#define __launch_bounds__(...)

template <class T>
T __ldca(const T* address) {
  T value;
  std::memcpy(&value, sim::touch(address, sizeof(T), sizeof(T), false), sizeof(T));
  return value;
}

template <class T>
void __stwb(T* address, T value) {
  std::memcpy(sim::touch(address, sizeof(T), sizeof(T), true), &value, sizeof(T));
}

inline void __trap() { sim::fault("a kernel has trapped"); }

// More specialised than the vendor's template, so it learns the argument's type and can copy it.
template <class Argument>
cudaError_t cudaLaunchKernel(void (*entry)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t /*shared*/, cudaStream_t stream) {
  if (grid.x == 0 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  const sim::Inside inside;
  sim::load(reinterpret_cast<const void*>(entry));
  return sim::launch(stream, [=, argument = *static_cast<Argument*>(arguments[0])] {
    if (sim::sizes_only()) return sim::note_footprint(argument);
    sim::run_grid(entry, argument, grid.x, block.x);
  });
}
