#pragma once

// Runs the threads of a kernel on the host.

#include <vector_types.h>

// One kernel runs at a time.
inline uint3 blockIdx;
inline uint3 threadIdx;

namespace sim {

template <class Argument>
void run_grid(void (*entry)(Argument), const Argument& argument, unsigned blocks,
              unsigned threads) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) entry(argument);
  }
}

}  // namespace sim
